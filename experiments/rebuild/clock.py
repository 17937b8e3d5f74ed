"""The tables about simulated time: published counts, the time to a target, and what it costs."""

import math
import statistics

from experiments.rebuild.runs import Results, Rows, final, last
from fedjax_act.report.intervals import interval
from fedjax_act.report.records import SECONDS, Record
from fedjax_act.report.targets import describe_ratio

_PUBLISHED = {"fedavg": ("FedAvg", 28), "fedbuff": ("FedBuff", 6343)}
_STUDY = "claims/clock"
_PLAIN = {"algorithm": "fedavg", "selection": "uniform", "deadline": None}
_METHODS = {
    "FedAvg": _PLAIN,
    "FedAvg with a deadline": _PLAIN | {"deadline": 15},
    "Oort": _PLAIN | {"selection": "oort"},
    "FedBuff": _PLAIN | {"algorithm": "fedbuff"},
}
_TARGETS = 40, 45, 50
_TIMED = {
    "timed": "FedAvg with `--timing`",
    "oort": "Oort",
    "fedbuff": "FedBuff, buffer 10",
    "fedbuff-100": "The same, 100 at work",
    "fedbuff-2": "FedBuff, buffer 2",
    "fedasync": "FedAsync",
}
_MODELS = {"mlp": "MLP", "cnn": "`cnn`", "resnet20": "ResNet20"}


def versions(results: Results) -> Rows:
    rows = [["", "Published", "Our mean", "Our range", "Difference"]]
    for method, counts in results.json("model-versions").items():
        (name, theirs), ours = _PUBLISHED[method], statistics.fmean(counts)
        spread = f"{min(counts):,} to {max(counts):,}"
        rows.append([name, f"{theirs:,}", f"{ours:,.1f}", spread, f"{ours / theirs - 1:+.1%}"])
    return rows


def settings(results: Results) -> Rows:
    def picked(run: Record, name: str) -> str:
        assert run.pick is not None
        return f"{getattr(run.config, name):g}{'†' if name in run.pick.at_edge else ''}"

    rows = [["", "Clients' rate", "Server's rate", "Final accuracy", "Seconds in all"]]
    for name, setting in _METHODS.items():
        first = results.runs(_STUDY, **setting)[0]
        accuracy = results.scores(final, _STUDY, **setting).text()
        seconds = results.scores(last("clock"), _STUDY, **setting).text(digits=0)
        rows.append([name, picked(first, "lr"), picked(first, "server_lr"), accuracy, seconds])
    return rows


def times(results: Results) -> Rows:
    def seconds(name: str, target: int) -> list[float | None]:
        runs = sorted(results.runs(_STUDY, **_METHODS[name]), key=lambda run: run.config.seed)
        return [run.way_to(target / 100, SECONDS) for run in runs]

    def cell(name: str, target: int) -> str:
        pairs = list(zip(seconds(name, target), seconds("FedAvg", target), strict=True))
        reached = [(ours, theirs) for ours, theirs in pairs if ours and theirs]
        if len(reached) < len(pairs):
            seeds = sum(ours is not None for ours, _ in pairs)
            return f"reached with {seeds} of {len(pairs)} seeds"
        mean = f"{statistics.fmean(ours for ours, _ in reached):,.0f} s"
        if name == "FedAvg":
            return mean
        ratio = interval([math.log(ours / theirs) for ours, theirs in reached])
        return f"{mean}, {describe_ratio(ratio)}"

    return [
        ["", *(f"To {target}%" for target in _TARGETS)],
        *([name, *(cell(name, target) for target in _TARGETS)] for name in _METHODS),
    ]


def speeds(results: Results) -> Rows:
    measured = results.json("clock-cpu")["results"]
    return [
        ["", *_MODELS.values()],
        ["FedAvg, images a second", *(f"{measured[model]['fedavg']:,.0f}" for model in _MODELS)],
        *(
            [name, *(f"{measured[m][method] / measured[m]['fedavg']:.0%}" for m in _MODELS)]
            for method, name in _TIMED.items()
        ),
    ]


def population(results: Results) -> Rows:
    measured, counts = results.json("clock-cpu")["results"]["population"], (1000, 100_000)
    selections = {"fedbuff": "Uniform", "power-of-choice": "Power-of-Choice"}
    return [
        ["Selection", *(f"{count:,} clients" for count in counts)],
        *(
            [name, *(f"{measured[f'{selection}, {count}']:.1f} ms" for count in counts)]
            for selection, name in selections.items()
        ),
    ]
