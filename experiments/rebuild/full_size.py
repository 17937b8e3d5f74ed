"""The table of full-size runs. Each takes hours, so it also shows those that are not complete."""

from dataclasses import replace
from pathlib import Path

from experiments.rebuild.activations import NAMES, published_accuracy
from experiments.rebuild.runs import Results, Rows, best, final
from fedjax_act.config.presets import PRESETS
from fedjax_act.config.settle import resolve
from fedjax_act.sweep.grid import read_sweep

STUDIES = {
    "table-1": "Table 1: ConvNet4, participation 0.2, alpha 0.1",
    "table-14": "Table 14: ResNet20, participation 0.1, alpha 10",
}
_SWEEPS = Path(__file__).parents[1] / "claims"
_ROUNDS = PRESETS["released-code"].rounds


def accuracies(results: Results) -> Rows:
    rows = [["Setting", "Activation", "Published", "Ours, best", "Gap", "Ours, last", "Rounds"]]
    for study, words in STUDIES.items():
        kept = {run.config.act: run for run in results.started(f"claims/{study}")}
        for number, (config, *_) in enumerate(read_sweep(_SWEEPS / f"{study}.toml", {})):
            published = published_accuracy(resolve(replace(config, rounds=_ROUNDS)))
            ours = ["Not run", "", "", ""]
            if run := kept.get(config.act):
                ours = [f"{best(run):.2f}", f"{best(run) - published:+.1f}", f"{final(run):.2f}"]
                ours.append(f"{run.rounds} of {_ROUNDS}")
            rows.append(["" if number else words, NAMES[config.act], f"{published:.2f}", *ours])
    return rows
