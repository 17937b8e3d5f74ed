"""What a run writes about itself before its first round, and after its last."""

import math
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fedjax_act.config.options import Config
from fedjax_act.config.stages import describe_account
from fedjax_act.data.dataset import Dataset
from fedjax_act.nn.conv.native.build import uses_kernels
from fedjax_act.storage.run_folder import CONFIG, FORMAT_VERSION, SUMMARY, read_metrics, write_json
from fedjax_act.training.device import describe_device, product_type
from fedjax_act.training.experiment import Experiment
from fedjax_act.training.tuning import Tuning
from fedjax_act.version import versions


class Ending(NamedTuple):
    status: str
    reason: str | None
    blew_up: bool  # whether it counts as diverged although all of its rounds were finite


def write_config(
    folder: Path,
    experiment: Experiment,
    preset: str | None,
    tuning: Tuning,
    earlier_code: dict[str, list[str]],
) -> None:
    """`earlier_code` has the checksums of the code that trained the rounds so far."""
    code = earlier_code | {
        option: earlier + [checksum] * (earlier[-1:] != [checksum])
        for option, checksum in experiment.checksums.items()
        for earlier in [earlier_code.get(option, [])]
    }
    config = experiment.config
    products = product_type(config.precision, config.matmul_precision)
    kernels = "compiled" if uses_kernels() else "jax"
    record = {
        "format_version": FORMAT_VERSION,
        "preset": preset,
        **asdict(config),
        "versions": versions(),
        "device": describe_device() | {"products": products, "kernels": kernels} | asdict(tuning),
        "data_checksum": experiment.data_checksum,
        "checksums": code,
        **_about_data(experiment),
        **_attackers(experiment),
    }
    write_json(folder / CONFIG, record)


def write_summary(
    folder: Path, experiment: Experiment, ending: Ending, compile_seconds: float
) -> None:
    # From the file, so that it covers the rounds of earlier processes too.
    lines = read_metrics(folder)
    tested = [line for line in lines if "test_accuracy" in line]
    accuracies, last = [line["test_accuracy"] for line in tested], tested[-1] if tested else {}
    images, seconds = (sum(line[name] for line in lines) for name in ("images", "seconds"))
    labels = experiment.dataset.test["y"]
    summary = {
        **ending._asdict(),
        "rounds": len(lines),
        "final_accuracy": accuracies[-1] if accuracies else None,
        "best_accuracy": max(accuracies, default=None),
        "chance_accuracy": _chance(labels),
        "at_chance": bool(accuracies) and is_at_chance(accuracies[-1], labels),
        **{name: value for name, value in last.items() if name.startswith("client_accuracy")},
        **_picked(tested),
        **_privacy(experiment.config, lines),
        **_attackers(experiment),
        "test_held_out": experiment.dataset.held_out,
        **_about_data(experiment),
        "devices_used": experiment.devices,
        "images_per_second": images / seconds if lines else None,
        "compile_seconds": compile_seconds,
    }
    write_json(folder / SUMMARY, summary)


def is_at_chance(accuracy: float, labels: np.ndarray) -> bool:
    """Returns whether always guessing the commonest of the `labels` does about as well."""
    chance = _chance(labels)
    # Two standard errors, but no more than a small test split leaves room for.
    margin = min(2 * math.sqrt(chance * (1 - chance) / len(labels)), (1 - chance) / 4)
    return chance < 1 and accuracy <= chance + margin


def describe_input(dataset: Dataset, scaling: tuple[tuple[float, ...], ...]) -> dict[str, Any]:
    """The network gets `(sample / divisor - mean) / deviation`."""
    samples, (mean, deviation) = dataset.train["x"], scaling
    stored = {"shape": samples.shape[1:], "dtype": samples.dtype.name}
    divisor = 1 if dataset.has_features else 255
    return stored | {"divisor": divisor, "mean": mean, "deviation": deviation}


def _chance(labels: np.ndarray) -> float:
    return float(np.bincount(labels).max() / len(labels))


def _about_data(experiment: Experiment) -> dict[str, Any]:
    sample = describe_input(experiment.dataset, experiment.standardization)
    return {"class_names": experiment.dataset.class_names, "input": sample}


def _picked(tested: list[dict[str, Any]]) -> dict[str, Any]:
    """The first round with the best validation accuracy, and its test accuracy."""
    if not (validated := [line for line in tested if "validation_accuracy" in line]):
        return {}
    best = max(validated, key=lambda line: line["validation_accuracy"])
    return {
        "picked_round": best["round"],
        "picked_validation_accuracy": best["validation_accuracy"],
        "picked_accuracy": best["test_accuracy"],
    }


def _privacy(config: Config, lines: list[dict[str, Any]]) -> dict[str, Any]:
    if not config.is_private:
        return {}
    spent = lines[-1]["epsilon"] if lines else 0.0
    return {
        "epsilon": spent,
        "delta": config.dp_delta,
        "epsilon_for": describe_account(config),
        "epsilon_simulated": config.simulates_privacy,
    }


def _attackers(experiment: Experiment) -> dict[str, Any]:
    ids = experiment.inputs.hyperparameters.get("attacker_ids")
    return {} if ids is None else {"attacker_ids": ids.tolist()}
