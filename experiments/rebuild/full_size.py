"""The tables of full-size runs. Each takes hours, so they also show the incomplete ones."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from experiments.rebuild.activations import NAMES, published_accuracy
from experiments.rebuild.runs import Results, Rows, best, final
from fedjax_act.config.options import Config
from fedjax_act.config.presets import PRESETS
from fedjax_act.config.settle import resolve
from fedjax_act.report.records import Record
from fedjax_act.sweep.grid import read_sweep

_STUDIES = {
    "table-1": "Table 1: ConvNet4, participation 0.2, alpha 0.1",
    "table-14": "Table 14: ResNet20, participation 0.1, alpha 10",
}
_STARTS = {"full-step": "`paper`", "clipped": "`clipped`"}
_SWEEPS = Path(__file__).parents[1] / "claims"
_ROUNDS = PRESETS["released-code"].rounds


def accuracies(results: Results) -> Rows:
    rows = [["Setting", "Activation", "Published", "Ours, best", "Gap", "Ours, last", "Rounds"]]
    for study, words in _STUDIES.items():
        for number, (config, run) in enumerate(_planned(results, study)):
            published = published_accuracy(resolve(replace(config, rounds=_ROUNDS)))
            ours = ["Not run", "", "", ""]
            if run:
                ours = [f"{best(run):.2f}", f"{best(run) - published:+.1f}", f"{final(run):.2f}"]
                ours.append(f"{run.rounds} of {_ROUNDS}")
            rows.append(["" if number else words, NAMES[config.act], f"{published:.2f}", *ours])
    return rows


def starts(results: Results) -> Rows:
    rows = [["Preset", "Activation", "Highest loss", "Last loss", "Best", "Last", "Rounds"]]
    for study, words in _STARTS.items():
        for number, (config, run) in enumerate(_planned(results, study)):
            ours = ["Not run", "", "", "", ""]
            if run:
                losses = run.curves["train_loss"]
                ours = [f"{x:.1f}" for x in (max(losses), losses[-1], best(run), final(run))]
                ours.append(str(run.rounds))
            rows.append(["" if number else words, NAMES[config.act], *ours])
    return rows


def _planned(results: Results, study: str) -> Iterator[tuple[Config, Record | None]]:
    kept = {run.config.act: run for run in results.started(f"claims/{study}")}
    for point in read_sweep(_SWEEPS / f"{study}.toml", {}):
        yield point.config, kept.get(point.config.act)
