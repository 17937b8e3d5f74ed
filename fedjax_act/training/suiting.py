"""Suiting the options that nobody chose to the data, and to the weights that a run starts from."""

from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any

from fedjax_act.config.config import Config
from fedjax_act.config.options import flag_of
from fedjax_act.config.parts.model import offers_taken
from fedjax_act.config.presets import INIT_OPTIONS, amend
from fedjax_act.config.settle import FOLLOWERS
from fedjax_act.config.user_code import UserCode, blamed_on, is_reference
from fedjax_act.data.dataset import Dataset
from fedjax_act.data.strata import TOKENS
from fedjax_act.errors import InputError
from fedjax_act.nn.models.registry import MODELS
from fedjax_act.storage.bert_weights import check_architecture
from fedjax_act.storage.weights import read_weights

# Within each pair, the same weights give the same function. Only training differs.
_SAME_IN_TESTS = ({"bn", "fixbn"}, {"pn", "npn"}, {"projected", "scaled"})
# What a user's model must take for a recorded option to reach it.
_ARGUMENT_OF = {"act": "act", "gelu": "act", "width": "width"}
_ARGUMENT_OF |= dict.fromkeys(("norm", "gn_groups", "pn_form"), "norm")


def suited(
    config: Config,
    dataset: Dataset,
    chosen: Collection[str],
    code: UserCode,
    notify: Callable[[str], None] = lambda _: None,
) -> Config:
    """Returns `config` with better defaults. The options in `chosen` stay as they are."""
    changes = {}
    if config.init and "init" in chosen:
        with blamed_on("--init", config.init):
            if config.model == "bert" or (dataset.tokenizer and "model" not in chosen):
                check_architecture(config.init)
            changes = _from_weights(config, chosen, code)
        if news := [f"{flag_of(n)} {v}" for n, v in changes.items() if v != getattr(config, n)]:
            notify(f"--init {config.init} brings its own {', '.join(news)}.")
    if config.model in MODELS and "model" not in (*chosen, *changes):
        if dataset.has_features:
            changes["model"] = "mlp"
        elif dataset.tokenizer and not MODELS[config.model].reads_text:
            changes["model"] = "transformer"
    if changes:
        kept = {name: getattr(config, name) for name in FOLLOWERS if name in chosen}
        config = amend(config, **{"model_args": config.model_args} | kept | changes)
    if "partition" not in chosen and "client" in dataset.train:
        return replace(config, partition="natural")
    if "partition" not in chosen and dataset.label_kind == TOKENS:
        return replace(config, partition="iid")
    return config


def _from_weights(config: Config, chosen: Collection[str], code: UserCode) -> dict[str, Any]:
    """Returns what the source of the weights records. Refuses a chosen option that conflicts."""
    recorded = read_weights(config.init or "", code).options
    model = config.model if "model" in chosen else recorded.get("model", config.model)
    if "model" not in chosen:
        _refuse_code("model", model)
    if is_reference(model):
        taken = offers_taken(model, code)
        unreachable = {name for name, own in _ARGUMENT_OF.items() if own not in taken}
        recorded = {n: v for n, v in recorded.items() if n not in (*unreachable, "resnet_act")}
    if model != recorded.get("model"):  # The arrays' names and shapes show whether it is a twin.
        recorded = {n: v for n, v in recorded.items() if n not in ("model", "model_args")}
    changes = {}
    for name in (name for name in INIT_OPTIONS if name in recorded):
        ours, theirs = getattr(config, name), recorded[name]
        if name == "model_args":
            changes[name] = {**theirs, **ours}
        elif name not in chosen or ours in (None, ()):
            _refuse_code(name, theirs)
            changes[name] = theirs
        elif not _agree(ours, theirs):
            raise InputError(
                f"its weights were trained with {flag_of(name)} {theirs}, and would compute "
                f"something else with {ours}. Leave {flag_of(name)} out."
            )
    return changes


def _refuse_code(option: str, value: Any) -> None:
    """Refuses a name to import. A file of weights may be a stranger's, and must not choose one."""
    if option in ("model", "act") and is_reference(value):
        raise InputError(
            f"its weights are for {flag_of(option)} {value}, which is code that only you may name. "
            f"Give {flag_of(option)}."
        )


def _agree(ours: Any, theirs: Any) -> bool:
    if all(isinstance(each, str) and is_reference(each) for each in (ours, theirs)):
        return True  # The same code may have another name by now.
    return ours == theirs or {ours, theirs} in _SAME_IN_TESTS
