"""The `run` command."""

import json
import sys
import time
from collections.abc import Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

from fedjax_act.cli.flags import parse_run_flags
from fedjax_act.cli.progress import round_progress
from fedjax_act.data.dataset import checksum
from fedjax_act.data.sources import load_dataset
from fedjax_act.report.curves import draw_curves
from fedjax_act.study import run_folder
from fedjax_act.study.device import describe_device
from fedjax_act.study.experiment import Experiment, build_experiment
from fedjax_act.study.loop import run_rounds
from fedjax_act.study.signals import signals_deferred
from fedjax_act.study.work import Work, check_memory, count_work

_DIVERGED = 3
_SECONDS_BETWEEN_PICTURES = 60

_say = partial(print, flush=True)


def run(arguments: Sequence[str], program: str) -> int:
    request = parse_run_flags(arguments, program)
    if request.out is not None:
        run_folder.check_unused(request.out)
    _say(request.origin)
    dataset = load_dataset(request.config.dataset, data_dir=request.config.data_dir, notify=_say)
    if request.expected_checksum and request.expected_checksum != checksum(dataset):
        print("Warning: the data differs from that run's, so the results will.", file=sys.stderr)
    experiment = build_experiment(request.config, dataset)
    work = count_work(experiment)
    check_memory(work)
    _say(_describe(experiment, work))
    if request.dry_run:
        _say(json.dumps(asdict(experiment.config), indent=2))
        return 0

    folder = run_folder.claim(request.out, experiment.config)
    _say(f"Writing to {folder}")
    summary = _train(experiment, folder, request.preset)
    if summary["status"] == "diverged":
        print(f"Diverged. {summary['reason']} A lower --lr may help.", file=sys.stderr)
        return _DIVERGED
    _say(
        f"Final accuracy {summary['final_accuracy']:.2%}, best {summary['best_accuracy']:.2%}, "
        f"{summary['images_per_second']:,.0f} images a second. See {folder / run_folder.CURVES}"
    )
    return 0


def _train(experiment: Experiment, folder: Path, preset: str | None) -> dict[str, Any]:
    drawn = time.monotonic()
    try:
        with round_progress(experiment.config.rounds) as show:

            def on_round(line: dict[str, Any]) -> None:
                nonlocal drawn
                show(line)
                if time.monotonic() - drawn > _SECONDS_BETWEEN_PICTURES:
                    draw_curves(folder, experiment.config)
                    drawn = time.monotonic()

            return run_rounds(experiment, folder, on_round, preset)
    finally:
        with signals_deferred():
            draw_curves(folder, experiment.config)


def _describe(experiment: Experiment, work: Work) -> str:
    config = experiment.config
    return (
        f"{config.title()}.\n{work.parameters:,} parameters, "
        f"{config.rounds:,} rounds: {work.training_images:,} training images, "
        f"{work.test_images:,} test images, {work.operations / 1e12:,.2f} TFLOP, "
        f"on {describe_device()['kind']}."
    )
