"""Noticing that a run's loss has blown up, and judging at its end whether it recovered."""

import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from fedjax_act.training.callbacks import Callback, Progress

_TIMES_GUESSING = 3  # A deep network's first steps can reach twice the loss of guessing.


def lasting_blow_up(
    lines: Sequence[dict[str, Any]], classes: int, at_chance: bool, personal: bool = False
) -> str | None:
    """Returns why a run with these lines of metrics counts as diverged, or None if it does not.

    Its training loss blew up, and it ended at chance. Or its test loss ended above that of
    guessing, while the training loss was still as high or the accuracy had not come back. Where
    clients have `personal` models, the server's tests say nothing, and the training loss decides.
    """
    trained = [line for line in lines if line.get("train_loss") is not None]
    if not (high := [line for line in trained if _is_blown_up(line["train_loss"], classes)]):
        return None
    first, last, still_high = high[0], lines[-1], high[-1] is trained[-1]
    before = [line.get("test_accuracy") or 0 for line in lines if line["round"] < first["round"]]
    fell = last["test_accuracy"] < max(before, default=0)
    tests_badly = last["test_loss"] is None or last["test_loss"] > _guessing(classes)
    lasts = still_high if personal else at_chance or (tests_badly and (still_high or fell))
    if not lasts:
        return None
    return (
        f"In round {first['round']}, the training loss blew up to {first['train_loss']:.3g}, "
        f"where guessing gives {_guessing(classes):.2g}, and the run never recovered."
    )


class BlowUpWarning(Callback):
    """Warns once for each run. `warn` gets the run's folder and the news."""

    def __init__(self, warn: Callable[[Path, str], None]) -> None:
        self._warn = warn
        self._warned: set[Path] = set()

    def on_record(self, progress: Progress) -> None:
        loss, classes = progress.metrics["train_loss"], len(progress.dataset.class_names)
        # A loss that is not finite is None, and ends the run with a message of its own.
        if _is_blown_up(loss or 0, classes) and progress.folder not in self._warned:
            self._warned.add(progress.folder)
            self._warn(
                progress.folder,
                f"the training loss has blown up: it is {loss:.3g} in round {progress.round}, "
                f"where guessing gives {_guessing(classes):.2g}. The run goes on, and counts as "
                f"diverged unless it recovers. Try {_remedies(progress)}.",
            )


def _guessing(classes: int) -> float:
    return math.log(max(classes, 2))


def _is_blown_up(loss: float, classes: int) -> bool:
    return loss > _TIMES_GUESSING * _guessing(classes)


def _remedies(progress: Progress) -> str:
    config = progress.config
    remedies = ["--clip-norm=2"] * (not config["clip_norm"])
    remedies += ["a lower --dp-clip"] * bool(config["dp_noise"])
    return " or ".join([*remedies, f"--lr={config['lr'] / 2:g} or less"])
