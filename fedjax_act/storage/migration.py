"""Reading runs of formats 1 and 2 as today's: their options, their results and their checkpoints.

What those formats did unasked, a migrated run names as an option. No file is rewritten.
"""

import math
import pathlib
import tempfile
from collections.abc import Collection, Generator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

import numpy as np

from fedjax_act.config.config import Config
from fedjax_act.config.parts.optimizer import USUAL_RATES
from fedjax_act.config.parts.privacy import describe_account
from fedjax_act.config.parts.uploads import NONE, ROBUST_RULES, attacker_count
from fedjax_act.config.presets import PRESETS
from fedjax_act.config.settle import resolve
from fedjax_act.config.user_code import is_reference
from fedjax_act.federated.layers import Path, matching
from fedjax_act.tasks.classification import Classification
from fedjax_act.tasks.scores import Line, lasting_blow_up, scores_of

FIRST_CURRENT_FORMAT = 3
MENDED = "format 2"  # stands among the checksums for a built-in method that has since been mended
_CHANGED_DEFAULTS = (
    *("crop_padding", "flip", "partition", "pn_form", "noise_draw", "dp_delta", "public_data"),
    *("server_bias_correction", "upload_personal", "robust_attackers", "lenient", "holdout_seed"),
)
_EARLIER_DELTA = 1e-5
_TEST_SAMPLES = dict.fromkeys(("cifar10", "cifar100", "mnist", "fashion_mnist"), 10_000)
_MOST_TEST_SAMPLES = 200_000
_ACCURACY_ROUNDING = 1e-6  # Earlier formats added up batches' means in float32.
_MANIFEST = "manifest.ocdbt"
_PART = "ocdbt.process_0"
_LACKING_IN_FORMAT_1 = {"noise_draw": "batch", "dp_delta": _EARLIER_DELTA}
# What a run did before it recorded these options.
LACKING_IN_ANY_FORMAT: dict[str, Any] = {"holdout_seed": 0, "fine_tune_epochs": 0}
# A run that describes no metrics is from before there were other tasks.
EARLIER_SCORES = {
    name: scores_of(Classification())[name]
    for name in ("loss", "accuracy", "top2_accuracy", "top3_accuracy")
}
EARLIER_SCORE = EARLIER_SCORES[Classification.score]


def was_personal(config: Config) -> bool:
    """Returns whether clients had models of their own, in a run that did not record it."""
    return config.algorithm in ("fedbn", "fedper")


def fewest_test_samples(lines: Sequence[Line], config: Config) -> int | None:
    """Returns a lower bound on the number of test samples, for a run that did not record it.

    An accuracy is a count over that number, so it is no less than the least that explains them all.
    """
    if config.dataset in _TEST_SAMPLES:
        return _TEST_SAMPLES[config.dataset]
    sizes = np.arange(1, _MOST_TEST_SAMPLES + 1)
    key = EARLIER_SCORE.test_key
    for accuracy in {line[key] for line in lines if line.get(key) is not None}:
        counts = accuracy * sizes
        sizes = sizes[np.abs(counts - counts.round()) <= _ACCURACY_ROUNDING * sizes]
    return int(sizes[0]) if len(sizes) else None


def migrate_config(config: Config, named: Collection[str], arrays: Collection[str]) -> Config:
    """Returns today's options, given those `named` in the file and the checkpoint's `arrays`."""
    lacking = {name: value for name, value in _LACKING_IN_FORMAT_1.items() if name not in named}
    params = [tuple(name.split("/")[2:]) for name in arrays if name.startswith("variables/params/")]
    return as_it_trained(_upgraded(replace(config, **lacking)), params)


def rewritten_options(checkpoint_contents: dict[str, Any]) -> set[str]:
    """Returns the options for which this checkpoint may have other values than its migrated run."""
    return set() if "format" in checkpoint_contents else {"robust_attackers", "freeze"}


def migrate_lines(lines: list[Line], config: Config) -> list[Line]:
    """Marks an epsilon as simulated, which formats 1 and 2 did not, also in a resumed run."""
    if not config.simulates_privacy:
        return lines
    return [line | {"epsilon_simulated": True} for line in lines]


def is_current_summary(summary: dict[str, Any]) -> bool:
    return "blew_up" in summary


def migrate_summary(summary: dict[str, Any], lines: list[Line], config: Config) -> dict[str, Any]:
    """Adds the verdicts that a summary of format 1 or 2 lacks."""
    summary = dict(summary)
    if config.simulates_privacy:
        summary |= {"epsilon_simulated": True, "epsilon_for": describe_account(config)}
    if summary.get("status") != "finished":
        return summary
    # Whatever checks the files names their damage, so it is not for this function to raise.
    with suppress(TypeError, KeyError, ZeroDivisionError):
        classes = len(summary["class_names"])
        # Format 1 does not say, so there it is within a point of one class in all.
        guessed = summary[f"final_{EARLIER_SCORE.name}"] < 1 / classes + 0.01
        at_chance = summary.setdefault("at_chance", guessed)
        guessing_loss = math.log(max(classes, 2))
        reason = lasting_blow_up(
            lines, EARLIER_SCORE, guessing_loss, at_chance=at_chance, personal=was_personal(config)
        )
        if reason:
            summary |= {"status": "diverged", "reason": reason, "blew_up": True}
    return summary


def kept_on_resuming(saved: Config, given: dict[str, Any]) -> dict[str, Any]:
    """Returns the options that a run keeps, though its first command would now give others."""
    names = [*_CHANGED_DEFAULTS, *_changed_by_method(saved)]
    kept = {name: getattr(saved, name) for name in names if name not in given}
    # The first command lacks the paths that `_frozen_as_before` added to its patterns.
    added = set(saved.freeze) - set(given.get("freeze", saved.freeze))
    if saved.lenient and added and all("/" in name for name in added):
        rest = tuple(pattern for pattern in saved.freeze if pattern not in added)
        if rest == given["freeze"]:
            kept["freeze"] = saved.freeze
    return kept


def _upgraded(config: Config) -> Config:
    """Returns the options under which today's code does what formats 1 and 2 did under `config`."""
    changes: dict[str, Any] = {"lenient": True}
    for name in ("server_bias_correction", "upload_personal"):
        if name in config.method.options.values():
            changes[name] = True
    if config.reads_privately:
        changes["public_data"] = True
    return replace(config, **changes)


def as_it_trained(settled: Config, params: Sequence[Path]) -> Config:
    """Names what formats 1 and 2 worked out from the clients, and from the model's `params`."""
    expected = settled.robust_attackers
    if expected is None and settled.robust in ROBUST_RULES.owners("robust_attackers"):
        mean = math.ceil(attacker_count(settled) * settled.cohort_size / settled.clients)
        expected = mean or max(1, settled.cohort_size // 10)
    freeze = _frozen_as_before(settled.freeze, params)
    return replace(settled, robust_attackers=expected, freeze=freeze)


def _frozen_as_before(patterns: Sequence[str], params: Sequence[Path]) -> tuple[str, ...]:
    """Adds the layers that a pattern also covered in format 2, as fc covered fc_out."""
    # Format 2 read each underscore as the start of a nested layer.
    by_nested = {tuple(part.replace("_", "/") for part in path): path for path in params}
    named = []
    for pattern in patterns:
        name, sign = pattern.lstrip("!"), "!" if pattern.startswith("!") else ""
        covered = {by_nested[path] for path in matching(by_nested, name.replace("_", "/"))}
        beyond = covered - set(matching(params, name))
        named += [pattern, *sorted(sign + "/".join(path) for path in beyond)]
    return tuple(named)


def mended_checksums(config: Config) -> dict[str, list[str]]:
    """Returns a checksum for each built-in method that computed something else in those formats."""
    noised_fixbn = config.norm == "fixbn" and (config.is_private or config.attack != NONE)
    frozen_fedbn = config.algorithm == "fedbn" and bool(config.freeze)
    may_overshoot = config.compression.startswith("quantize") or is_reference(config.compression)
    mended = {
        "algorithm": config.algorithm in ("feddyn", "fedexp") or noised_fixbn or frozen_fedbn,
        "attack": config.attack == "alie" and config.attack_scale is None,
        "compression": config.error_feedback and may_overshoot,
    }
    return {option: [MENDED] for option, differs in mended.items() if differs}


def with_earlier_defaults(config: Config, preset: str | None, chosen: Collection[str]) -> Config:
    """Returns the run that a sweep's words meant in formats 1 and 2, given what they mean now."""
    start = PRESETS[preset or "paper"]
    defaults = {
        "crop_padding": 4 if start.crop_padding is None else start.crop_padding,
        "flip": True if start.flip is None else start.flip,
        "pn_form": "scaled" if preset == "large-batch" else "projected",
        "noise_draw": "image" if preset == "npn" else "batch",
        "dp_delta": _EARLIER_DELTA,
        **LACKING_IN_ANY_FORMAT,
    }
    if config.is_private:
        defaults["dp_clip"] = 1.0
    if preset:
        defaults |= {name: getattr(start, name) for name in _changed_by_method(config)}
    if preset and "preset" not in chosen:  # A sweep started from paper, which does not clip.
        defaults["clip_norm"] = None
    unnamed = {name: value for name, value in defaults.items() if name not in chosen}
    return _upgraded(resolve(replace(config, **unnamed)))


def _changed_by_method(config: Config) -> list[str]:
    """Returns the options that a preset set then, and that the optimiser or the method sets now."""
    changed = {
        "lr": config.optimizer in USUAL_RATES,
        "aggregation": config.algorithm in ("feddyn", "fedexp"),
    }
    return [name for name, differs in changed.items() if differs]


def leaf_numbers(
    stored: dict[str, Any], group: str, names: list[str], wanted: list[str]
) -> dict[str, int]:
    """Returns each stored leaf's number by its name, given the names that today's state has."""
    if "format" not in stored:  # Format 1 has no names, and its leaves are in today's order.
        count = len(stored.get(group, {}))
        names = [*wanted, "a state"][:count]
    numbers = {name: number for number, name in enumerate(names)}
    if stored.get("format") == 2 and group == "client_memory" and wanted:
        # FedBN's clients kept more than the normalisations.
        return {name: number for name, number in numbers.items() if name in wanted}
    return numbers


def is_unmerged(path: pathlib.Path) -> bool:
    """Returns whether Orbax skipped its merge, as in format 1 under a path with brackets."""
    return (path / _PART / _MANIFEST).exists() and not (path / _MANIFEST).exists()


@contextmanager
def merged(path: pathlib.Path) -> Generator[pathlib.Path]:
    """Yields a view that Orbax can read. One process wrote it all, so its part is the whole."""
    with tempfile.TemporaryDirectory() as folder:
        for entry in (*path.glob("_*"), *path.glob("*.txt"), *(path / _PART).iterdir()):
            pathlib.Path(folder, entry.name).symlink_to(entry.absolute())
        yield pathlib.Path(folder)
