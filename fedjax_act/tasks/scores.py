"""Judging a run from its lines of metrics, with none of its task's code."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from fedjax_act.errors import check_choice
from fedjax_act.tasks.task import LOSS, Task, metrics_of

Line: TypeAlias = dict[str, Any]  # of metrics.jsonl; a value that was not finite is None
CLOCK = "clock"  # the key of the simulated seconds in a line
CLIENT_STATISTICS = ("mean", "deviation", "worst_tenth")
UNSEEN_STATISTICS = ("unseen", "unseen_adapted")  # the means of the clients that never train
_ACRONYMS = {"auc": "AUC", "f1": "F1", "rmse": "RMSE", "mae": "MAE", "r2": "R squared"}
_TIMES_GUESSING = 3  # A deep network's first steps can reach twice the loss of guessing.


class Score(NamedTuple):
    """A score is one of a task's metrics with its direction, by which runs can be judged."""

    name: str
    higher_is_better: bool
    percent: bool  # whether it is a share from 0 to 1, which is shown in per cent
    shown_as: str = ""  # the label that a report's `--names` gave it
    by_clients: bool = False  # whether it is the mean of the clients' values, not the server's

    @property
    def of_clients(self) -> "Score":
        return self._replace(by_clients=True)

    @property
    def of_server(self) -> "Score":
        return self._replace(by_clients=False)

    @property
    def label(self) -> str:
        """The name as it stands in a sentence."""
        name = self.shown_as or _ACRONYMS.get(self.name, self.name.replace("_", " "))
        return f"mean client {name}" if self.by_clients else name

    @property
    def tested_label(self) -> str:
        """The name of its value on the test samples."""
        return self.label if self.by_clients else f"test {self.label}"

    @property
    def test_key(self) -> str:
        return self.client_key("mean") if self.by_clients else f"test_{self.name}"

    @property
    def validation_key(self) -> str:
        if self.by_clients:
            return f"client_validation_{self.name}_mean"
        return f"validation_{self.name}"

    def client_key(self, statistic: str) -> str:
        """Returns the key in a line of one of `CLIENT_STATISTICS` or `UNSEEN_STATISTICS`."""
        return f"client_{self.name}_{statistic}"

    @property
    def keys(self) -> list[str]:
        """Every key under which a line may have this metric."""
        server = self.of_server
        validation = server.validation_key, self.of_clients.validation_key
        of_clients = map(self.client_key, CLIENT_STATISTICS + UNSEEN_STATISTICS)
        return [server.test_key, *validation, *of_clients]

    def merit(self, value: Any) -> Any:
        """Returns the value, or an array of them, with the sign that makes higher better."""
        return value if self.higher_is_better else -value

    def format(self, value: float | None, decimals: int = 2) -> str:
        """Returns the value as a message shows it. `decimals` applies to percentages."""
        if value is None:
            return "not finite"
        return f"{value:.{decimals}%}" if self.percent else f"{value:.4g}"

    def final(self, lines: Sequence[Line]) -> float | None:
        """Returns the last tested value."""
        tested = (line[self.test_key] for line in reversed(lines) if self.test_key in line)
        return next(tested, None)

    def best(self, lines: Sequence[Line]) -> float | None:
        """Returns the best tested value."""
        line = self._best_line(lines, self.test_key)
        return None if line is None else line[self.test_key]

    def picked(self, lines: Sequence[Line]) -> Line | None:
        """Returns the first line with the best value on the validation split, if there is one."""
        return self._best_line(lines, self.validation_key)

    def _best_line(self, lines: Sequence[Line], key: str) -> Line | None:
        measured = (line for line in lines if line.get(key) is not None)
        return max(measured, key=lambda line: self.merit(line[key]), default=None)


def capitalized(text: str) -> str:
    """Returns the text as the start of a sentence. A name such as "mAP" or "κ" stays as it is."""
    first = text.partition(" ")[0]
    return text[0].upper() + text[1:] if first.isascii() and first.islower() else text


def scores_of(task: Task) -> dict[str, Score]:
    """Returns a score for each of the task's metrics, by name."""
    return {
        name: Score(name, bool(metric.higher_is_better), bool(metric.percent))
        for name, metric in metrics_of(task).items()
    }


def choose_score(scores: Mapping[str, Score], name: str) -> Score:
    """Returns the score that `--score` names, or refuses the name."""
    return scores[check_choice("--score", name, scores)]


def summarize(lines: Sequence[Line], scores: Iterable[Score], judge: Score) -> dict[str, Any]:
    """Returns each metric's final and best value, and its values in the round that `judge` picks.

    They are the clients' means if `judge` is. The keys are those of `summary.json`.
    """
    summary: dict[str, Any] = {"score": judge.name, "by_clients": judge.by_clients}
    last_tested = next((line for line in reversed(lines) if judge.test_key in line), {})
    picked = judge.picked(lines)
    if picked:
        summary["picked_round"] = picked["round"]
    for score in (each._replace(by_clients=judge.by_clients) for each in scores):
        summary[f"final_{score.name}"] = score.final(lines)
        summary[f"best_{score.name}"] = score.best(lines)
        for key in map(score.client_key, CLIENT_STATISTICS + UNSEEN_STATISTICS):
            if key in last_tested:
                summary[key] = last_tested[key]
        if picked:
            summary[f"picked_{score.name}"] = picked.get(score.test_key)
            summary[f"picked_validation_{score.name}"] = picked.get(score.validation_key)
    return summary


def is_blown_up(loss: float | None, guessing_loss: float) -> bool:
    """Returns whether a training loss is far above that of a model whose outputs are all 0."""
    return loss is not None and guessing_loss > 0 and loss > _TIMES_GUESSING * guessing_loss


def lasting_blow_up(
    lines: Sequence[Line], score: Score, guessing_loss: float, *, at_chance: bool, personal: bool
) -> str | None:
    """Returns why a run with these lines counts as diverged, or None if it does not.

    Its training loss blew up, and it ended at chance. Or its test loss ended above that of
    guessing, while the training loss was still as high or the score had not come back. Where
    clients have `personal` models, the server's tests say nothing, and the training loss decides.
    """
    trained = [line for line in lines if line.get("train_loss") is not None]
    high = [line for line in trained if is_blown_up(line["train_loss"], guessing_loss)]
    if not high:
        return None
    first, still_high = high[0], high[-1] is trained[-1]
    if personal:
        lasts = still_high
    else:
        before = score.best([line for line in lines if line["round"] < first["round"]])
        final, test_loss = score.final(lines), lines[-1].get(f"test_{LOSS}")
        fell = before is not None and (final is None or score.merit(final) < score.merit(before))
        tests_badly = test_loss is None or test_loss > guessing_loss
        lasts = at_chance or (tests_badly and (still_high or fell))
    if not lasts:
        return None
    return (
        f"In round {first['round']}, the training loss blew up to {first['train_loss']:.3g}, "
        f"where guessing gives {guessing_loss:.2g}, and the run never recovered."
    )
