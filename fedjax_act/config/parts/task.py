"""The task: what a run learns, and which of its metrics judges it."""

from dataclasses import dataclass
from typing import cast

from fedjax_act.config import checks
from fedjax_act.config.options import Role, choice_or_own, option
from fedjax_act.config.registry import Entry, Registry
from fedjax_act.config.user_code import UserCode
from fedjax_act.data.sources.registry import LABELS_OF_TASKS
from fedjax_act.data.strata import CLASSES, LabelKind
from fedjax_act.errors import check_choice
from fedjax_act.tasks.classification import Classification
from fedjax_act.tasks.next_token import NextToken
from fedjax_act.tasks.regression import Regression
from fedjax_act.tasks.task import Task

USUAL_TASKS: dict[LabelKind, type[Task]] = {
    task.labels: task for task in (Classification, Regression, NextToken)
}
TASKS = Registry("task", {name: Entry(USUAL_TASKS[own]) for name, own in LABELS_OF_TASKS.items()})


@dataclass(frozen=True, kw_only=True)
class TaskOptions:
    HEADING = "Task"

    task: str = choice_or_own("classification", TASKS, "What the model learns")
    score: str | None = option(
        None,
        checks.name,
        "The task's metric that judges the run, such as loss. Left out: the task's own choice.",
        Role.RECORDING,
    )


def resolve_task(name: str, classes: int, code: UserCode) -> Task:
    return code.entry(TASKS, name, Task, classes=classes).build({})


def labels_read_by(name: str, code: UserCode) -> LabelKind:
    """Returns what a task takes the labels for. The data is read before a task can be made."""
    if name in LABELS_OF_TASKS:
        return LABELS_OF_TASKS[name]
    stated = getattr(code.find("task", name), "labels", CLASSES)
    return cast(LabelKind, check_choice(f"--task {name}: its labels", stated, USUAL_TASKS))
