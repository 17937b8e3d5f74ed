"""Running a user's model on made-up samples, to see what it really does."""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax.errors import InvalidRngError, ModifyScopeVariableError

from fedjax_act.config.form import Form
from fedjax_act.config.parts.task import USUAL_TASKS
from fedjax_act.data.sources.labels import some
from fedjax_act.errors import InputError
from fedjax_act.nn.adapter import apply, around_layers, initialize
from fedjax_act.nn.kernels.build import kernel_choice
from fedjax_act.nn.nnx import Trace
from fedjax_act.tasks.next_token import NextToken
from fedjax_act.tasks.objective import training_output
from fedjax_act.tracing import Program, reads_as_indices, trace
from fedjax_act.trees import PyTree, leaf_paths

_SAMPLES = 6  # in a made-up batch
_REAL = 4  # of those. The rest stand for padding.
_ROUNDING = 1e-5  # as a share of the largest output
_GIVE_MODE = "Give its __call__ an argument `train`, and pass that on to those layers."


@dataclass(frozen=True, kw_only=True)
class Behaviour:
    layers: list[nn.Module]
    has_statistics: bool
    is_random: bool  # in training
    still_layers: list[str]  # those whose batch statistics training does not move
    moves_statistics: bool
    reads_ids: bool  # whether it takes its input for whole numbers, as an embedding does
    bounded_by: str | None  # the function in which it ends, if that bounds its outputs
    counts_padding: bool


def try_model(model: nn.Module, form: Form) -> Behaviour:
    """Returns what the model does, and refuses one that would train or test in the wrong mode."""
    reads_ids = form.vocabulary > 0 or _reads_ids(model, form.shape)
    layers: list[nn.Module] = []
    dropped: list[bool] = []

    def note(layer: nn.Module, call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        output = call(*args, **kwargs)
        layers.append(layer)
        if isinstance(layer, nn.Dropout) and isinstance(layer.rate, float) and layer.rate:
            dropped.append(output is not (args[0] if args else kwargs["inputs"]))
        elif isinstance(layer, Trace) and layer.dropped is not None:
            dropped.append(layer.dropped)
        return output

    def trial(batches: jax.Array) -> PyTree:
        variables = initialize(model, jax.random.key(0), batches[0])
        if "params" not in variables:
            raise InputError("it has no parameters to train.")
        tested = _test(model, variables, batches, form)
        with around_layers(note):
            return tested, *_train(model, _shaken(variables, 0.02), batches, form)

    # The second batch has other padding. In both, the first two samples are the same.
    batches = np.random.RandomState(0).randn(2, _SAMPLES, *form.shape).astype(np.float32)
    batches[1, :_REAL] = batches[0, :_REAL]
    batches[:, 1] = batches[:, 0]
    batches[1, _REAL:] += 3
    if form.vocabulary:
        batches = (1000 * batches).astype(np.int32) % form.vocabulary
    with kernel_choice("jax"):
        tests, trainings, moved = jax.device_get(jax.jit(trial)(batches))
    tested, in_other_batch, shaken = tests
    trained, with_other_key, with_other_padding = trainings
    if dropped and not any(dropped):
        raise InputError(f"its dropout stays off in training. {_GIVE_MODE}")
    if _differ(tested[:_REAL], in_other_batch[:_REAL]) or _differ(tested[0], tested[1]):
        raise InputError(
            "in testing, a sample's logits depend on the rest of its batch, or on chance, so it "
            f"still acts as in training. {_GIVE_MODE}"
        )
    has_moved = dict(zip(leaf_paths(moved), jax.tree.leaves(moved), strict=True))
    still = ["/".join(path[:-1]) for path in has_moved if not has_moved[path]]
    bounded_by = None
    if np.abs(shaken).max() <= 1 and np.ptp(shaken) > 0:
        sums_to_one = np.allclose(tested.sum(-1), 1, atol=0.02)
        bounded_by = "softmax" if sums_to_one else "a sigmoid or the like"
    return Behaviour(
        layers=layers,
        has_statistics=bool(has_moved),
        is_random=any(dropped) or _differ(trained, with_other_key),
        still_layers=list(dict.fromkeys(still)),
        moves_statistics=any(has_moved.values()),
        reads_ids=reads_ids,
        bounded_by=bounded_by,
        counts_padding=_differ(trained[:_REAL], with_other_padding[:_REAL]),
    )


def check_statistics(behaviour: Behaviour, lenient: bool) -> None:
    if behaviour.still_layers and not (lenient and behaviour.moves_statistics):
        raise InputError(
            f"its batch statistics do not move in training, in {some(behaviour.still_layers)}, so "
            f"they would stay 0 and 1. {_GIVE_MODE}"
        )


def check_soundness(behaviour: Behaviour, needs_logits: bool) -> None:
    """Refuses a model that would train, but to a wrong result."""
    if behaviour.bounded_by and needs_logits:
        raise InputError(
            f"it ends in {behaviour.bounded_by}. The loss takes logits and applies softmax itself, "
            "so it would barely learn. Return the last layer's output as it is."
        )
    if behaviour.counts_padding:
        raise InputError(
            "it pools over a batch, and counts the padding of a client's last one. Give its "
            "__call__ an argument `mask`, which marks the real samples, or use Flax's BatchNorm."
        )


def check_is_causal(model: nn.Module, form: Form) -> None:
    """Refuses a model in which a token's outputs follow a later token, in training or testing."""
    length = form.shape[0]
    cuts = np.unique(np.clip([1, length // 2, length - 1], 1, length))
    tokens = np.random.RandomState(0).randint(form.vocabulary, size=(2, length), dtype=np.int32)
    is_later = np.arange(length) >= np.append(length, cuts)[:, None, None]
    batches = np.where(is_later, (tokens + 1) % form.vocabulary, tokens)

    def trial(batches: jax.Array) -> jax.Array:
        variables = _shaken(initialize(model, jax.random.key(0), batches[0]), 0.1)

        def in_both_modes(x: jax.Array) -> jax.Array:
            batch, mask, task = {"x": x, "y": x}, jnp.ones(len(x), bool), NextToken()
            trained = training_output(task, model, variables, jax.random.key(0), batch, mask)
            return jnp.array([trained.logits, apply(model, variables, x)], jnp.float32)

        return jax.lax.map(in_both_modes, batches)

    with kernel_choice("jax"), jax.default_matmul_precision("highest"):
        first, *changed = np.asarray(jax.jit(trial)(batches))
    for cut, outputs in zip(cuts, changed, strict=True):
        if np.abs(outputs - first)[:, :, :cut].max() > _ROUNDING * np.abs(first).max():
            raise InputError(
                "a token's outputs change with the later tokens that they are to predict. Mask its "
                "attention, pad its convolutions on the left, and normalise each token by itself."
            )


def _reads_ids(model: nn.Module, shape: tuple[int, ...]) -> bool:
    def test(x: jax.Array) -> jax.Array:
        return apply(model, initialize(model, jax.random.key(0), x), x)

    def traced(dtype: Any) -> Program | None:
        with kernel_choice("jax"), suppress(Exception):  # The trial that follows names the cause.
            return trace(test, jax.ShapeDtypeStruct((_SAMPLES, *shape), dtype))

    if on_floats := traced(jnp.float32):
        reads_ids = reads_as_indices(on_floats, on_floats.inputs[0])
        if reads_ids and len(shape) > 1:
            raise InputError(
                "it takes its input for whole numbers, and the data was read as images, whose "
                f"pixels reach it scaled. Read it as rows, with --sample-shape={math.prod(shape)}."
            )
        return reads_ids
    if traced(jnp.int32):
        raise InputError(
            "it needs integers, and a run holds all samples as floats. Begin its __call__ with "
            "x = x.astype(int). It then gets whole numbers as they are, with no scaling."
        )
    return False


def _test(model: nn.Module, variables: PyTree, batches: jax.Array, form: Form) -> jax.Array:
    """Returns the logits of each batch in testing, and of the first under large weights."""

    def logits(case: tuple[jax.Array, jax.Array]) -> jax.Array:
        x, shake = case
        try:
            output = apply(model, _shaken(variables, shake), x)
        except (InvalidRngError, ModifyScopeVariableError):
            raise InputError(
                f"in testing it draws random numbers, or changes its variables. {_GIVE_MODE}"
            ) from None
        shapes = jax.tree.map(jnp.shape, output)
        wanted = _SAMPLES, *form.label_shape, form.outputs
        if shapes != wanted:
            raise InputError(
                f"for {_SAMPLES} samples it must return logits of shape {wanted}, not "
                f"{shapes}. An argument `classes` gets the number of classes."
            )
        return output.astype(jnp.float32)

    return jax.lax.map(logits, (batches[np.array([0, 1, 0])], jnp.array([0.02, 0.02, 3])))


def _train(
    model: nn.Module, variables: PyTree, batches: jax.Array, form: Form
) -> tuple[jax.Array, PyTree]:
    """Returns the logits as they are, with another key and with other padding; and what moves."""

    def step(case: tuple[jax.Array, jax.Array]) -> tuple[Any, PyTree]:
        x, seed = case
        batch = {"x": x, "y": form.some_labels(_SAMPLES)}
        mask = jnp.arange(_SAMPLES) < _REAL
        key = jax.random.key(seed)
        output = training_output(USUAL_TASKS[form.labels](), model, variables, key, batch, mask)
        for name, values in output.statistics.items():
            if jax.tree.map(jnp.shape, values) != jax.tree.map(jnp.shape, variables[name]):
                raise InputError(f'its collection "{name}" grows with each call.')
        before, after = (each.get("batch_stats", {}) for each in (variables, output.statistics))
        return jnp.float32(output.logits), jax.tree.map(lambda a, b: (a != b).any(), before, after)

    logits, moved = jax.lax.map(step, (batches[np.array([0, 0, 1])], jnp.array([0, 1, 0])))
    return logits, jax.tree.map(jnp.any, moved)


def _shaken(variables: PyTree, size: Any) -> PyTree:
    """Moves each parameter a little, since a layer that starts at 0 hides all that is before it."""

    def shake(leaf: jax.Array) -> jax.Array:
        ripple = jnp.sin(1 + jnp.arange(leaf.size, dtype=jnp.float32) ** 1.5).reshape(leaf.shape)
        return (leaf + size * ripple).astype(leaf.dtype)

    return {**variables, "params": jax.tree.map(shake, variables["params"])}


def _differ(first: np.ndarray, second: np.ndarray) -> bool:
    return bool(np.abs(first - second).max() > 0.01 * np.abs(first).max())
