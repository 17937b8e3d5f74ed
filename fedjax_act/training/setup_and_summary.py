"""What a run writes about itself before its first round, and after its last."""

from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fedjax_act.config.config import Config
from fedjax_act.config.form import form_of
from fedjax_act.config.parts.data import Scaling
from fedjax_act.config.parts.privacy import describe_account
from fedjax_act.data.dataset import Dataset
from fedjax_act.nn.kernels.build import uses_kernels
from fedjax_act.storage.run_folder import CONFIG, FORMAT_VERSION, SUMMARY, read_metrics, write_json
from fedjax_act.storage.saved_config import describe_scores
from fedjax_act.tasks.scores import CLOCK, Line, lasting_blow_up, summarize
from fedjax_act.tasks.task import Chance, chance_of, metrics_of
from fedjax_act.training.device import describe_device, product_type
from fedjax_act.training.experiment import Experiment
from fedjax_act.training.tuning import Tuning
from fedjax_act.version import versions


class Ending(NamedTuple):
    status: str
    reason: str | None = None
    blew_up: bool = False  # whether it counts as diverged although all of its rounds were finite


def write_config(
    folder: Path,
    experiment: Experiment,
    preset: str | None,
    tuning: Tuning,
    earlier_code: dict[str, list[str]],
) -> None:
    """Writes `config.json`. `earlier_code` has the checksums of the rounds so far."""
    checksums = dict(earlier_code)
    for part, checksum in experiment.checksums.items():
        history = checksums.get(part, [])
        if history[-1:] != [checksum]:
            checksums[part] = [*history, checksum]
    config = experiment.config
    arithmetic = {
        "products": product_type(config.precision, config.matmul_precision),
        "kernels": "compiled" if uses_kernels() else "jax",
    }
    record = {
        "format_version": FORMAT_VERSION,
        "preset": preset,
        **asdict(config),
        "versions": versions(),
        "device": describe_device() | arithmetic | asdict(tuning),
        "data_checksum": experiment.data_checksum,
        "checksums": checksums,
        "metrics": describe_scores(experiment.scores.values()),
        "task_score": experiment.parts.task.score,
        "outputs": experiment.parts.form.outputs,
        "personal": experiment.traits.personal,
        **_about_data(experiment),
        **_attackers(experiment),
    }
    write_json(folder / CONFIG, record)


def write_summary(
    folder: Path, experiment: Experiment, ending: Ending, compile_seconds: float
) -> None:
    # From the file, so that it covers the rounds of earlier processes too.
    lines = read_metrics(folder)
    images, seconds = (sum(line[name] for line in lines) for name in ("images", "seconds"))
    summary = {
        **ending._asdict(),
        "rounds": len(lines),
        **summarize(lines, experiment.scores.values(), experiment.score),
        **{f"chance_{name}": chance.expected for name, chance in _chances(experiment).items()},
        "at_chance": _is_at_chance(experiment, lines, experiment.score.name),
        **_privacy(experiment.config, lines),
        **_schedule(experiment.config, lines),
        **_attackers(experiment),
        "test_held_out": experiment.dataset.held_out,
        **_about_data(experiment),
        "devices_used": experiment.devices,
        "images_per_second": images / seconds if lines else None,
        "compile_seconds": compile_seconds,
    }
    write_json(folder / SUMMARY, summary)


def judge_ending(experiment: Experiment, lines: list[Line]) -> Ending:
    """Returns how a run has ended whose rounds were all finite. `--score` has no say in that."""
    score = experiment.scores[experiment.parts.task.score]
    reason = lasting_blow_up(
        lines,
        score,
        experiment.guessing_loss,
        at_chance=_is_at_chance(experiment, lines, score.name),
        personal=experiment.traits.personal,
    )
    return Ending("diverged", reason, blew_up=True) if reason else Ending("finished")


def describe_input(dataset: Dataset, scaling: Scaling) -> dict[str, Any]:
    """Returns a sample's form and scale. The network gets `(x / divisor - mean) / deviation`."""
    samples = dataset.train["x"]
    encoding = {} if dataset.encoding is None else {"encoding": dataset.encoding.describe()}
    target = {"target": scaling.target} if scaling.target else {}
    return {
        "shape": samples.shape[1:],
        "dtype": samples.dtype.name,
        "divisor": 255 if samples.ndim > 2 else 1,
        "mean": scaling.mean,
        "deviation": scaling.deviation,
        **form_of(dataset).described(),
        **target,
        **encoding,
    }


def _chances(experiment: Experiment) -> dict[str, Chance]:
    """Returns what guessing gives on the test split, for each metric that can say."""
    labels = experiment.dataset.test["y"]
    metrics = metrics_of(experiment.parts.task)
    chances = {name: chance_of(metric, labels) for name, metric in metrics.items()}
    return {name: chance for name, chance in chances.items() if chance is not None}


def _is_at_chance(experiment: Experiment, lines: list[Line], name: str) -> bool:
    """A metric that cannot say what guessing gives leaves the question to the task's own score."""
    chances = _chances(experiment)
    name = name if name in chances else experiment.parts.task.score
    score = experiment.judged(name)
    final, chance = score.final(lines), chances.get(name)
    if final is None or chance is None:
        return False
    limits = [chance.limit]
    test = experiment.client_tests.get("test")
    if score.by_clients and test and test.mix is None:
        # One large, lopsided client makes guessing look better than it is for most clients.
        labels = experiment.dataset.splits[test.split]["y"][test.rows]
        by_client = np.split(labels, np.flatnonzero(np.diff(test.owners.ids)) + 1)
        metric = metrics_of(experiment.parts.task)[name]
        own = (chance_of(metric, each) for each in by_client)
        expected = np.mean([each.expected for each in own if each])
        limits.append(float(expected) + chance.limit - chance.expected)
    return all(score.merit(final) <= score.merit(limit) for limit in limits)


def _about_data(experiment: Experiment) -> dict[str, Any]:
    sample = describe_input(experiment.dataset, experiment.scaling)
    return {"class_names": experiment.dataset.class_names, "input": sample}


def _privacy(config: Config, lines: list[Line]) -> dict[str, Any]:
    if not config.is_private:
        return {}
    return {
        "epsilon": lines[-1]["epsilon"] if lines else 0.0,
        "delta": config.dp_delta,
        "epsilon_for": describe_account(config),
        "epsilon_simulated": config.simulates_privacy,
    }


def _schedule(config: Config, lines: list[Line]) -> dict[str, Any]:
    totals = {}
    if config.has_clock:
        totals[CLOCK] = lines[-1][CLOCK] if lines else 0.0
    if config.may_lose_jobs:
        totals["lost_jobs"] = sum(line["lost_jobs"] for line in lines)
    return totals


def _attackers(experiment: Experiment) -> dict[str, Any]:
    ids = experiment.inputs.hyperparameters.get("attacker_ids")
    return {} if ids is None else {"attacker_ids": ids.tolist()}
