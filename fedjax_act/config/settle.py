"""Settling the options that follow from others, from the data and from the user's code."""

import math
from dataclasses import replace
from typing import Any

from flax.traverse_util import flatten_dict

from fedjax_act.config.arguments import with_defaults
from fedjax_act.config.config import Config, declared
from fedjax_act.config.form import Form, form_of
from fedjax_act.config.parts.clients import check_unseen, settle_clients
from fedjax_act.config.parts.data import settle_data, settle_holdout
from fedjax_act.config.parts.model import check_samples_fit
from fedjax_act.config.parts.privacy import settle_privacy
from fedjax_act.config.parts.schedule import resolve_schedule_options, settle_schedule
from fedjax_act.config.parts.uploads import resolve_stages
from fedjax_act.config.schedule_trial import try_schedule
from fedjax_act.config.trials import model_cost, model_shapes, settle_network, try_task
from fedjax_act.config.user_code import UserCode, is_reference
from fedjax_act.data.dataset import Dataset
from fedjax_act.data.strata import CLASSES
from fedjax_act.errors import InputError
from fedjax_act.federated.layers import head_patterns
from fedjax_act.nn.models.registry import can_choose

FOLLOWERS = declared("follows")  # what each of these options becomes if it is None


def settle(config: Config, dataset: Dataset, code: UserCode) -> tuple[Config, Form]:
    """Returns the config as its run records it. Nothing changes an option after this."""
    code.checksums(config)  # They are taken before the code runs, and perhaps changes its state.
    form = try_task(config, form_of(dataset), code)
    _check_suits_labels(config, form)
    check_samples_fit(config, form)
    config = _settle_head(settle_network(resolve(config), form, code), form, code)
    if is_reference(config.algorithm):
        parameters = code.parameters("algorithm", config.algorithm)
        config = replace(config, algorithm_args=with_defaults(config.algorithm_args, parameters))
    config = settle_clients(resolve(config), dataset, code)
    check_unseen(config)
    config = settle_schedule(config, dataset, code)
    try_schedule(config, code)
    config = settle_data(settle_holdout(config, dataset), form)
    resolve_stages(config, form.classes, code).check()
    return settle_privacy(config), form


def resolve(config: Config) -> Config:
    """Does the part of `settle` that needs no data and imports no code, as a report must."""
    if not can_choose("norm", config.model):
        config = replace(config, norm="none")
    for names in (["norm"], FOLLOWERS):  # The others may follow the normalisation.
        found = {name: FOLLOWERS[name](config) for name in names if getattr(config, name) is None}
        if found:
            config = replace(config, **found)
    if config.norm == "fixbn" and config.fixbn_round is None:
        # It is no follower, so a run that is given more rounds keeps it.
        config = replace(config, fixbn_round=math.ceil(config.rounds / 2))
    arguments = with_defaults(config.algorithm_args, config.method.parameters)
    if arguments != config.algorithm_args:
        config = replace(config, algorithm_args=arguments)
    config = resolve_schedule_options(config)
    if config.method.centralized:
        config = replace(config, partition="dirichlet")  # With one client, it gives all the data.
        config = replace(config, unseen_clients=0, fine_tune_epochs=0)
        return replace(config, clients=1, participation=1, server_lr=1, keep_momentum=True)
    return config


def _check_suits_labels(config: Config, form: Form) -> None:
    """Refuses what has no meaning for the task."""
    predicts = f"--task={config.task} predicts {form.labels}"
    if form.labels not in config.method.labels:
        raise InputError(
            f"--algorithm={config.algorithm} compares samples by their features, for tasks on "
            f"{' or '.join(config.method.labels)}, and {predicts}. Choose another."
        )
    if config.attack == "label-flip" and form.labels != CLASSES:
        raise InputError(
            f"--attack=label-flip reverses the order of the classes, and {predicts}. Choose "
            "another, such as sign-flip."
        )
    if form.vocabulary and (config.micro_batch_size or math.inf) < config.batch_size:
        raise InputError(
            "--micro-batch-size is not for text, since pieces of a batch would weigh its tokens "
            "unevenly, and share their dropout. Leave it out, and lower --batch-size."
        )


def _settle_head(config: Config, form: Form, code: UserCode) -> Config:
    """Names the last layer of a user's model to a built-in rule that would not find it."""
    is_open = "layers" in config.method.parameters and not config.algorithm_args.get("layers")
    if not (is_open and is_reference(config.model)) or config.lenient:
        return config
    path, shapes = model_cost(config, form, code).head, model_shapes(config, form, code)
    head = "/".join(path)
    params: dict[Any, Any] = flatten_dict(shapes["params"])
    widths = [leaf.shape[-1:] for place, leaf in params.items() if place[: len(path)] == path]
    if not path or (form.outputs,) not in widths:
        raise InputError(
            f"--algorithm={config.algorithm} needs the last layer of {config.model}, and no Dense, "
            "Linear or Conv layer gives its outputs. Name it, as in --algorithm-args layers=NAME."
        )
    if head_patterns(None, shapes) == [head]:
        return config
    return replace(config, algorithm_args=config.algorithm_args | {"layers": head})
