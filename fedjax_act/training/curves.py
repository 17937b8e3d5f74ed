"""A run's learning curves."""

import time
from pathlib import Path
from typing import Any

from fedjax_act.config.checks import is_run_metric
from fedjax_act.plotting import COLOURS
from fedjax_act.storage import run_folder
from fedjax_act.tasks.scores import capitalized
from fedjax_act.tasks.task import LOSS
from fedjax_act.training.callbacks import Callback, Progress
from fedjax_act.training.curve_panels import Curve, Panel, draw_panels
from fedjax_act.training.experiment import Experiment

_ORANGE, _GREEN = COLOURS[1:3]
_SECONDS_BETWEEN_PICTURES = 60
_MOST_OWN_METRICS = 10


class Curves(Callback):
    """Keeps one run's `curves.png` up to date."""

    def __init__(self, experiment: Experiment) -> None:
        self._experiment = experiment
        self._drawn_at = time.monotonic()

    def on_record(self, progress: Progress) -> None:
        if time.monotonic() - self._drawn_at > _SECONDS_BETWEEN_PICTURES:
            self.on_end(progress)

    def on_end(self, progress: Progress) -> None:
        draw_curves(progress.folder, self._experiment)
        self._drawn_at = time.monotonic()


def draw_curves(folder: Path, experiment: Experiment) -> None:
    """Draws the score and the loss, and below them what a rule or a callback has logged."""
    lines = run_folder.read_metrics(folder)
    score, scores = experiment.score, experiment.scores.values()
    names = dict.fromkeys(name for line in lines for name in line)
    own = [name for name in names if not is_run_metric(name, scores)][:_MOST_OWN_METRICS]

    def series(name: str, label: str | None = None, scale: float = 1, **style: Any) -> Curve:
        measured = [line for line in lines if isinstance(line.get(name), int | float)]
        rounds, values = [line["round"] for line in measured], [line[name] for line in measured]
        return Curve(rounds, [scale * value for value in values], label, **style)

    judged = capitalized(score.tested_label)
    if score.percent:
        first = Panel(f"{judged} (%)", [series(score.test_key, scale=100)], includes=(0, 100))
    else:
        first = Panel(judged, [series(score.test_key)])
    place = "clients" if score.by_clients else "server"
    losses = [
        series("train_loss", "Training, on the clients", colour=_ORANGE, dashes="--"),
        series(experiment.judged(LOSS).test_key, f"Test, on the {place}"),
    ]
    panels = [first, Panel("Loss", losses, includes=(0,))]
    panels += [Panel(name, [series(name, colour=_GREEN)]) for name in own]
    picture = draw_panels(experiment.config.title(), panels, len(lines))
    run_folder.write_atomically(folder / run_folder.CURVES, picture)
