"""Trying a run's parts on shapes alone: what they hold, and whether they can train.

Each trial gets a config with only the options that it depends on, and is remembered under that.
So a sweep of many runs tries each distinct model or method once.
"""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from fedjax_act.config.assembly import Parts, network_of, resolve_parts
from fedjax_act.config.checks import is_run_metric
from fedjax_act.config.config import Config
from fedjax_act.config.form import Form
from fedjax_act.config.hyperparameters import PRESENT, hyperparameters_of, option_values
from fedjax_act.config.model_trial import (
    Behaviour,
    check_is_causal,
    check_soundness,
    check_statistics,
    try_model,
)
from fedjax_act.config.options import flag_of
from fedjax_act.config.parts.lora import divide, on_frozen
from fedjax_act.config.parts.model import offers_taken, resolve_activation
from fedjax_act.config.parts.task import resolve_task
from fedjax_act.config.parts.uploads import NONE
from fedjax_act.config.user_code import UserCode, blamed_on, is_reference
from fedjax_act.data.clients import Clients
from fedjax_act.data.strata import TOKENS
from fedjax_act.errors import InputError, check_whole
from fedjax_act.federated.federate import rule_without_frozen
from fedjax_act.federated.freezing import frozen_by
from fedjax_act.federated.optimizers import check_starts_afresh
from fedjax_act.federated.rule import Rule, is_personal, overrides
from fedjax_act.federated.sharing import sharing_of
from fedjax_act.federated.state import State, tables_of
from fedjax_act.nn.cost import Cost, count_cost
from fedjax_act.nn.features import apply_with_features
from fedjax_act.nn.kernels.build import kernel_choice
from fedjax_act.nn.nnx import Trace
from fedjax_act.nn.population import PopulationNorm
from fedjax_act.tasks.classification import Classification
from fedjax_act.tasks.evaluation import finish_mean, measure
from fedjax_act.tasks.next_token import NextToken
from fedjax_act.tasks.objective import mean_loss, task_loss
from fedjax_act.tasks.scores import choose_score, scores_of
from fedjax_act.tasks.task import Task, WholeSetMetric, chance_of, metrics_of
from fedjax_act.trees import PyTree, count_bytes, take_rows

_NORMS = {
    "BatchNorm": "bn",
    "GroupNorm": "gn",
    "InstanceNorm": "gn",
    "LayerNorm": "ln",
    "RMSNorm": "ln",
}
_LAYER_OPTIONS = ("gn_groups", "noise", "noise_variance", "noise_mode")
# The options that decide a model's shapes, and the further ones that its code can see.
_SHAPE_OPTIONS = ("model", "model_args", "width", "norm", "pn_form", "noise_draw")
_NETWORK_OPTIONS = (
    *("act", "gelu", "resnet_act", "precision", "batch_size"),
    *("gn_groups", "noise", "noise_mode"),
)
# The options that decide the shapes of a round's state, and those of its stack of uploads.
_METHOD_OPTIONS = (
    *("task", "algorithm", "algorithm_args", "optimizer", "keep_momentum", "freeze"),
    *("compression", "error_feedback", "fine_tune_epochs"),
    *("lora", "lora_layers"),
)
_STACK_OPTIONS = (
    *("attack", "attackers", "robust", "robust_attackers", "bucket_size"),
    *("clients", "participation", "unseen_clients", "concurrency", "buffer"),
)
METHOD_PARTS = ("algorithm", "optimizer", "attack", "robust", "compression")
_TRIAL_SAMPLES = 7  # Few models have as many outputs, so a sum over the wrong axis shows.
_MOST_GUESSES = 256


class MethodTraits(NamedTuple):
    """What follows from a rule and an optimiser, whoever wrote them."""

    trained_parameters: int
    server_bytes: int  # of the state, but for its tables
    client_bytes: int  # of one row of those
    stack_bytes: int  # of the cohort's uploads, where they are kept side by side
    personal: bool  # whether each client has a model of its own
    whole_batch: bool  # whether its loss may tie a batch's samples together
    statistics_bytes: tuple[int, int] = (0, 0)  # of batch statistics, in an upload and a download
    keeps_models: bool = False  # whether clients keep weights of their own between rounds
    adapts: bool = False  # whether a client trains before it is tested
    predicts: bool = False  # whether the rule turns a model's outputs into others


class TrialRound(NamedTuple):
    """A round on as few clients as the stages need.

    Attributes:
        start: Gets the variables, and gives the first state.
        train: Gets a state and the data. It gives the next state, the round's report, and the
            first client's own model, with any prediction that the rule makes of it.
    """

    start: Callable[[PyTree], State]
    train: Callable[[State, PyTree], PyTree]


def try_task(config: Config, form: Form, code: UserCode) -> Form:
    """Returns the form with the task's outputs. Refuses a task that cannot train or judge."""
    outputs = code.remembered(_try_task, config.task, form)
    if config.score is not None:
        choose_score(scores_of(resolve_task(config.task, form.classes, code)), config.score)
    return form._replace(outputs=outputs)


def score_trial_batch(task: Task, outputs: jax.Array, labels: jax.Array) -> PyTree:
    """Returns all that a run computes of a task: its loss, the gradient of that, its metrics."""
    mask = jnp.ones(len(labels), bool)
    descent = jax.value_and_grad(lambda outputs: mean_loss(task, outputs, labels, mask))(outputs)
    measured = measure(task, outputs, labels)
    for name, metric in metrics_of(task).items():
        if not isinstance(metric, WholeSetMetric):  # The host combines those.
            measured[name] = finish_mean(name, metric, measured[name])
    return descent, measured


def trial_batch(form: Form) -> tuple[jax.ShapeDtypeStruct, jax.ShapeDtypeStruct]:
    """Returns the shapes of the outputs and labels that `score_trial_batch` takes."""
    samples = _TRIAL_SAMPLES + 1 if form.outputs == _TRIAL_SAMPLES else _TRIAL_SAMPLES
    labels = form.blank_batch(samples)["y"]
    return jax.ShapeDtypeStruct((*labels.shape, form.outputs), jnp.float32), labels


def guessing_loss(task_name: str, form: Form, code: UserCode) -> float:
    """Returns the task's mean loss over labels of all kinds, for a model whose outputs are 0."""
    task = resolve_task(task_name, form.classes, code)
    count = 2 if form.labels == TOKENS else min(form.classes or 2, _MOST_GUESSES)
    labels = form.some_labels(count)
    outputs = np.zeros((*labels.shape, form.outputs), np.float32)
    return float(jax.jit(lambda *batch: task.loss(*batch).mean())(outputs, labels))


def model_cost(config: Config, form: Form, code: UserCode) -> Cost:
    cost, _ = code.remembered(_cost_and_shapes, _shapes_alone(config), form)
    return cost


def whole_shapes(config: Config, form: Form, code: UserCode) -> PyTree:
    """Returns the shapes of the network's own variables."""
    _, shapes = code.remembered(_cost_and_shapes, _shapes_alone(config), form)
    return shapes


def model_shapes(config: Config, form: Form, code: UserCode) -> PyTree:
    """Returns the shapes of the variables in a run's state. LoRA's frozen ones are not there."""
    _, shapes = _divided_shapes(config, form, code)
    return shapes


def method_traits(config: Config, form: Form, code: UserCode) -> MethodTraits:
    """Returns the traits of a run's method. Refuses a rule or an optimiser that cannot train."""
    traits = code.remembered(_try_method, method_alone(config), form)
    if is_reference(config.optimizer) and not (config.keep_momentum or config.lenient):
        variables = model_shapes(config, form, code)
        trained = frozen_by(variables, config.freeze).inside(variables)
        entry = resolve_parts(config, form, code).optimizer.entry
        with blamed_on("--optimizer", config.optimizer):
            check_starts_afresh(entry.build({}, 1.0, 0.0), trained["params"])
    return traits


def network_alone(config: Config) -> Config:
    """Returns a config with only the options that a network's code can see."""
    return replace(_shapes_alone(config), **_picked(config, _NETWORK_OPTIONS))


def method_alone(config: Config) -> Config:
    """Returns a config with only the options that decide the shapes of a round's state."""
    options = _picked(config, _METHOD_OPTIONS)
    if any(is_reference(getattr(config, name)) for name in METHOD_PARTS):
        options["batch_size"] = config.batch_size
    if config.attack != NONE or config.robust != NONE:
        options |= _picked(config, _STACK_OPTIONS)
    return replace(_shapes_alone(config), momentum=PRESENT if config.momentum else 0, **options)


def trial_round(parts: Parts, code: UserCode) -> TrialRound:
    hyperparameters = hyperparameters_of(parts.config)
    frozen, _ = _divided_shapes(parts.config, parts.form, code)
    frozen = jax.tree.map(
        lambda leaf: np.broadcast_to(np.zeros((), leaf.dtype), leaf.shape), frozen
    )
    model = on_frozen(parts.config, parts.network(hyperparameters), frozen)
    algorithm = parts.algorithm(hyperparameters, task_loss(parts.task, model), client_chunk=1)
    rule = parts.method.build_rule(option_values(parts.config, hyperparameters))
    size = _trial_clients(parts.config)

    def start(variables: PyTree) -> State:
        return algorithm.init(jax.random.key(0), variables, clients=size)

    def train(state: State, data: PyTree) -> PyTree:
        clients = Clients.from_indices([range(parts.config.batch_size)] * size)
        state, info = algorithm.step(state, data, clients.cohort(np.arange(size)))
        own = algorithm.personal(state, 0)
        if overrides(rule, "adapt"):
            own = take_rows(algorithm.adapted(state, data, clients.cohort([0])), 0)
        if overrides(rule, "predict"):
            own = own, algorithm.predict(state, 0, *apply_with_features(model, own, data["x"]))
        return state, info, own

    return TrialRound(start, train)


def settle_network(config: Config, form: Form, code: UserCode) -> Config:
    """Tries a user's activation and model, and returns the config with the model's normalisation.

    An option that the model would ignore is refused.
    """
    if is_reference(config.act):
        code.remembered(_try_activation, Config(act=config.act))
    if not is_reference(config.model):
        return config
    bare = replace(_shapes_alone(config), act=config.act)
    behaviour = code.remembered(_try_model, bare, form)
    task = resolve_task(config.task, form.classes, code)
    with blamed_on("--model", config.model):
        if not config.init:  # Pretrained statistics may be meant to stay.
            check_statistics(behaviour, config.lenient)
        if not config.lenient:
            check_soundness(behaviour, needs_logits=isinstance(task, Classification | NextToken))
    if config.micro_batch_size and behaviour.is_random:
        raise InputError(
            f"--micro-batch-size would give each piece of a batch the same dropout in "
            f"{config.model}. Leave it out."
        )
    found = _with_own_norm(bare, behaviour)
    taken = offers_taken(config.model, code)
    _refuse_ignored_options(config, found, taken)
    # A model that takes `norm` is always given one, so its own layers say nothing of the flag.
    norm = (config.norm or "none") if "norm" in taken else found.norm
    config = replace(config, norm=norm, pn_form=found.pn_form)
    if config.lenient:
        return config
    standardize = config.standardize and not behaviour.reads_ids
    return replace(config, noise_draw=found.noise_draw, standardize=standardize)


def _refuse_ignored_options(config: Config, found: Config, taken: dict[str, str]) -> None:
    # For each option: the model's argument that carries it, and the values that need none.
    carried_by = {
        "act": ("act", [Config.act]),
        "width": ("width", [None]),
        "precision": ("dtype", [Config.precision]),
        "norm": ("norm", [None, found.norm]),
        "pn_form": ("norm", ["projected", found.pn_form]),
        "noise_draw": ("norm", ["batch", found.noise_draw]),
        **{name: ("norm", [getattr(Config, name)]) for name in _LAYER_OPTIONS},
    }
    for name, (argument, harmless) in carried_by.items():
        asked = getattr(config, name)
        if asked not in harmless and argument not in taken:
            raise InputError(
                f"{flag_of(name)}={asked} would change nothing: {config.model} takes no argument "
                f"`{argument}`. Give it one, or leave the flag out."
            )


def _picked(config: Config, names: tuple[str, ...]) -> dict[str, Any]:
    return {name: getattr(config, name) for name in names}


def _shapes_alone(config: Config) -> Config:
    """Returns a config with only the options that decide the model's shapes."""
    act = config.act if is_reference(config.act) else Config.act  # A user's may have parameters.
    return Config(act=act, **_picked(config, _SHAPE_OPTIONS))


def _divided_shapes(config: Config, form: Form, code: UserCode) -> tuple[PyTree, PyTree]:
    shapes, head = whole_shapes(config, form, code), model_cost(config, form, code).head
    if not config.has_frozen_base:
        return {}, shapes
    return jax.eval_shape(lambda whole: divide(config, jax.random.key(0), whole, head), shapes)


def _trial_clients(config: Config) -> int:
    return config.cohort_size if config.robust != NONE or config.attack != NONE else 1


def _try_task(name: str, form: Form, code: UserCode) -> int:
    task = resolve_task(name, form.classes, code)
    with blamed_on("--task", name):
        if task.labels != form.labels:
            raise InputError(
                f"its labels are {task.labels}, and the data's are {form.labels}. The data is read "
                "by `labels` of the class or the object that --task names."
            )
        form = form._replace(outputs=check_whole("outputs()", task.outputs(form.classes)))
        scores = scores_of(task)
        if task.score not in scores:
            raise InputError(f"its score, {task.score!r}, is none of {', '.join(scores)}.")
        if is_reference(name):  # A built-in task is spared this compilation and trace.
            _check_rows_are_independent(task, form)
            jax.eval_shape(lambda *batch: score_trial_batch(task, *batch), *trial_batch(form))
        for metric in metrics_of(task).values():
            chance_of(metric, form.some_labels(form.classes or 2))
    return form.outputs


def _check_rows_are_independent(task: Task, form: Form) -> None:
    """Refuses a loss or a metric whose value for one sample changes with the other samples."""
    shape = trial_batch(form)[0].shape
    # Two batches that have only their first sample in common.
    values = np.random.RandomState(0).uniform(0.1, 0.9, (2, *shape)).astype(np.float32)
    values[1, 0] = values[0, 0]
    lowest_or_highest = np.zeros((2, shape[0]), int)
    lowest_or_highest[1, 1:] = 1
    labels = form.some_labels(2)[lowest_or_highest]

    def first_row(values: jax.Array, labels: jax.Array) -> PyTree:
        return take_rows(measure(task, values, labels), 0)

    rows = jax.device_get(jax.jit(jax.vmap(first_row))(values, labels))
    for name, measured in rows.items():
        if not all(np.allclose(*pair, equal_nan=True) for pair in jax.tree.leaves(measured)):
            raise InputError(
                f"its {name} for one sample depends on the other samples of the batch. Note that "
                "outputs is [batch, outputs] and labels is [batch], so you may need outputs[:, 0]."
            )


def _try_activation(config: Config, code: UserCode) -> None:
    act = resolve_activation(config, code)
    given = jax.ShapeDtypeStruct((2, 3, 3, 4), jnp.float32)

    class Layer(nn.Module):  # The activation may have parameters.
        @nn.compact
        def __call__(self, x: jax.Array) -> jax.Array:
            return act(x)

    with blamed_on("--act", config.act):
        output, _ = jax.eval_shape(lambda x: Layer().init_with_output(jax.random.key(0), x), given)
        if getattr(output, "shape", None) != given.shape:
            raise InputError("it must return one array, of the shape that it is given.")


def _try_model(config: Config, form: Form, code: UserCode) -> Behaviour:
    model = network_of(config, form, code)
    with blamed_on("--model", config.model):
        behaviour = try_model(model, form)
        if form.labels == TOKENS:
            check_is_causal(model, form)
        return behaviour


def _cost_and_shapes(config: Config, form: Form, code: UserCode) -> tuple[Cost, PyTree]:
    with blamed_on("--model", config.model) if form.vocabulary else nullcontext():
        return count_cost(network_of(config, form, code), form.shape, form.sample_type)


def _try_method(config: Config, form: Form, code: UserCode) -> MethodTraits:
    parts = resolve_parts(config, form, code)
    rule = parts.method.build_rule(option_values(config, hyperparameters_of(config)))
    variables = model_shapes(config, form, code)
    with blamed_on("--algorithm", config.algorithm):
        trial = trial_round(parts, code)
    with blamed_on("--freeze", " ".join(config.freeze)):
        trained = frozen_by(variables, config.freeze).inside(variables)
    # A whole round is slow to trace, and only these can fail in it or need a stack.
    suspects = [name for name in METHOD_PARTS if is_reference(getattr(config, name))]
    suspects += [name for name in ("robust", "attack") if getattr(config, name) != NONE]
    blamed = suspects[0] if suspects else "algorithm"
    with blamed_on(flag_of(blamed), getattr(config, blamed)), kernel_choice("jax"):
        state = jax.eval_shape(trial.start, variables)
        stack_bytes = _try_round(trial, parts, state) if suspects else 0
    on_server = state.server_optimizer_state, state.server_memory, state.server_stage_state
    return MethodTraits(
        trained_parameters=sum(leaf.size for leaf in jax.tree.leaves(trained["params"])),
        server_bytes=count_bytes((state.variables, state.tested_variables, on_server)),
        client_bytes=count_bytes(tables_of(state)) // _trial_clients(config),
        stack_bytes=stack_bytes,
        personal=is_personal(rule) or bool(config.fine_tune_epochs),
        keeps_models=overrides(rule, "personalize"),
        adapts=overrides(rule, "adapt") or bool(config.fine_tune_epochs),
        predicts=overrides(rule, "predict"),
        whole_batch=is_reference(config.algorithm) and overrides(rule, "local_loss"),
        statistics_bytes=_statistics_bytes(rule, variables, config.freeze),
    )


def _statistics_bytes(rule: Rule, shapes: PyTree, freeze: tuple[str, ...]) -> tuple[int, int]:
    def sent(variables: PyTree) -> tuple[PyTree, PyTree]:
        inner_rule, fixed = rule_without_frozen(rule, variables, freeze)
        sharing = sharing_of(inner_rule, fixed.inside(variables))
        return sharing.uploaded(variables), sharing.downloaded(variables)

    up, down = jax.eval_shape(sent, shapes)
    return count_bytes(up.get("batch_stats")), count_bytes(down.get("batch_stats"))


def _try_round(trial: TrialRound, parts: Parts, state: State) -> int:
    """Returns the bytes of the round's stack of uploads."""
    data = parts.form.blank_batch(parts.config.batch_size)
    after, info, _ = jax.eval_shape(trial.train, state, data)
    first, later = _types(state.server_memory), _types(after.server_memory)
    if first != later:
        raise InputError(f"its server_memory starts as {first}, and becomes {later}.")
    for name in info.metrics:
        if is_run_metric(name, scores_of(parts.task).values()):
            raise InputError(f"it logs {name!r}, as every run does. Choose another name.")
    return info.stack_bytes


def _types(tree: PyTree) -> str:
    return ", ".join(f"{leaf.dtype}{list(leaf.shape)}" for leaf in jax.tree.leaves(tree))


def _with_own_norm(config: Config, behaviour: Behaviour) -> Config:
    """Returns the config with the normalisation that the model has."""
    layers = behaviour.layers
    population = [layer for layer in layers if isinstance(layer, PopulationNorm)]
    if population:
        forms = [layer.form for layer in population]
        noisy = [layer for layer in population if layer.is_noisy()]
        return replace(
            config,
            norm="npn" if noisy else "pn",
            pn_form="projected" if "projected" in forms else forms[0],
            noise_draw=noisy[0].noise_draw if noisy else config.noise_draw,
        )
    kinds = {kind.__name__ for layer in layers for kind in type(layer).__mro__}
    kinds |= {layer.kind for layer in layers if isinstance(layer, Trace)}
    if behaviour.has_statistics:
        kinds.add("BatchNorm")
    return replace(config, norm=next((_NORMS[kind] for kind in _NORMS if kind in kinds), "none"))
