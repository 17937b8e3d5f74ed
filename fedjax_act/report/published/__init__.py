"""The papers' accuracies, and how near a setting of ours is to one of theirs.

activations.csv holds the tables of "Revisiting the Activation Function for Federated Image
Classification". population-normalization.csv holds Table 6 of the supplement to "Population
Normalization for Federated Learning". The figures are those papers' authors'.
"""

import csv
from collections import defaultdict
from functools import cache
from importlib import resources
from typing import Any, NamedTuple

from fedjax_act.config.arguments import ARGUMENTS_OF
from fedjax_act.config.config import Config
from fedjax_act.config.effects import options_without_effect
from fedjax_act.config.presets import preset_config
from fedjax_act.config.settle import resolve
from fedjax_act.report.axes import ABSENT, SETTING_OPTIONS, Setting, word

_SCORE = "accuracy"
_IDENTITY = ("dataset", "model", "algorithm", "act")
_MOST_DIFFERENCES = 8


class Published(NamedTuple):
    """A published setting, with the accuracies that its paper gives."""

    config: Config  # the nearest that this package has
    accuracies: dict[float, list[str]]  # per cent, and the tables that give each

    @property
    def unknown(self) -> str:
        """What the paper leaves open, if anything."""
        if self.config.uses_pn:
            return "its federation and PN's recipe are not published"
        return "its epochs and schedule are not published" if self.config.clients == 1 else ""

    def figures(self) -> str:
        return "; ".join(f"{value:.2f} ({where[0]})" for value, where in self.accuracies.items())


class Match(NamedTuple):
    published: Published
    differences: list[str]


def is_published_score(task: str, score_name: str | None) -> bool:
    """Returns whether the papers' figures are of this task and score. None is the task's own."""
    return task == "classification" and (score_name or _SCORE).lower() == _SCORE


@cache
def published_settings() -> list[Published]:
    return _settings_in(_rows("activations.csv"))


def _settings_in(activations: list[dict[str, str]]) -> list[Published]:
    """Returns the settings of these rows of the activation paper, and all of the supplement's."""
    found: dict[Config, dict[float, list[str]]] = defaultdict(lambda: defaultdict(list))
    for row in activations:
        options: dict[str, Any] = {name: row[name] for name in _IDENTITY}
        if row["clients"]:
            options |= {name: float(row[name]) for name in ("participation", "alpha", "lr")}
            options["clients"] = int(row["clients"])
        config = resolve(preset_config("released-code", **options))
        found[config][float(row["accuracy"])].append(f"Table {row['table']}")
    for row in _rows("population-normalization.csv"):
        for form, draw in (("scaled", "batch"), ("projected", "image")):  # It leaves these open.
            recipe = {"noise": row["noise"], "pn_form": form, "noise_draw": draw}
            config = resolve(preset_config("large-batch", **recipe))
            found[config][float(row["accuracy"])].append(f"PN supplement, Table {row['table']}")
    return [Published(config, dict(accuracies)) for config, accuracies in found.items()]


def nearest_published(setting: Setting) -> Match | None:
    """Returns the nearest with the same data, model, algorithm and activation, if any is near."""
    candidates = _with_identity(tuple(setting[name] for name in _IDENTITY))
    matches = [Match(each, _differences(setting, theirs, each)) for each, theirs in candidates]
    best = min(matches, key=lambda match: len(match.differences), default=None)
    return best if best and len(best.differences) <= _MOST_DIFFERENCES else None


@cache
def _with_identity(identity: tuple[str, ...]) -> list[tuple[Published, Setting]]:
    def matches(options: dict[str, Any]) -> bool:
        return tuple(options[name] for name in _IDENTITY) == identity

    # Resolving every row would take a second.
    settings = _settings_in(list(filter(matches, _rows("activations.csv"))))
    return [
        (each, {name: getattr(each.config, name) for name in _acting(each.config)})
        for each in settings
        if matches(vars(each.config))
    ]


def _differences(ours: Setting, theirs: Setting, published: Published) -> list[str]:
    theirs = {**theirs, **{name: ABSENT for name in ours if "." in name}}
    differences = [
        f"{name} is {word(ours[name])}, not {word(value) or 'left out'}"
        for name, value in theirs.items()
        if ours[name] != value
    ]
    # No option makes these the same.
    if "prox_mu" in published.config.method.options.values():
        differences.append("the paper's code draws FedProx's clients unevenly")
    elif published.config.model == "mobilenetv2":
        differences.append("the paper's code has ImageNet's strides")
    return differences


def _acting(config: Config) -> list[str]:
    idle = options_without_effect(config) | set(ARGUMENTS_OF.values())
    idle.add("holdout_seed")  # The papers' data has a test split.
    if config.participation == 1:  # The paper's clients are of one size, so all weightings agree.
        idle.add("aggregation")
    return [name for name in SETTING_OPTIONS if name not in idle]


@cache
def _rows(name: str) -> list[dict[str, str]]:
    return list(csv.DictReader(resources.files(__name__).joinpath(name).read_text().splitlines()))
