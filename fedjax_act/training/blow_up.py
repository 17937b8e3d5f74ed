"""Telling the user, while a run goes on, that its loss has blown up."""

import math
from collections.abc import Callable
from pathlib import Path

from fedjax_act.training.callbacks import Callback, Progress

_TIMES_GUESSING = 3  # A deep network's first steps can reach twice the loss of guessing.


class BlowUpWarning(Callback):
    """Warns once for each run. `warn` gets the run's folder and the news."""

    def __init__(self, warn: Callable[[Path, str], None]) -> None:
        self._warn = warn
        self._warned: set[Path] = set()

    def on_record(self, progress: Progress) -> None:
        loss, classes = progress.metrics["train_loss"], len(progress.dataset.class_names)
        guessing = math.log(max(classes, 2))
        # A loss that is not finite is None, and ends the run with a message of its own.
        if (loss or 0) > _TIMES_GUESSING * guessing and progress.folder not in self._warned:
            self._warned.add(progress.folder)
            self._warn(
                progress.folder,
                f"the training loss has blown up: it is {loss:.3g} in round {progress.round}, "
                f"where guessing gives {guessing:.2g}. The run goes on, but may not recover. "
                f"Try {_remedies(progress)}.",
            )


def _remedies(progress: Progress) -> str:
    config = progress.config
    remedies = ["--clip-norm=2"] * (not config["clip_norm"])
    remedies += ["a lower --dp-clip"] * bool(config["dp_noise"])
    return " or ".join([*remedies, f"--lr={config['lr'] / 2:g} or less"])
