"""Callbacks that send a run's metrics to TensorBoard, Weights & Biases and MLflow."""

import glob
import importlib
import importlib.util
import json
import os
import re
import time
import uuid
from collections.abc import Container, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fedjax_act.config.arguments import flattened
from fedjax_act.config.options import Config
from fedjax_act.errors import InputError
from fedjax_act.storage import lock, run_folder
from fedjax_act.training.callbacks import Callback, Progress

_PROJECT = "fedjax-act"
_LAST_ROUND = "last-round.txt"  # in W&B's folder for one stretch of a run

# Each keyword of `wandb.init` that has a default here, with its name among the settings and its
# environment variable.
_WANDB_NAMES = {
    "project": ("project", "WANDB_PROJECT"),
    "name": ("run_name", "WANDB_NAME"),
    "dir": ("root_dir", "WANDB_DIR"),
    "id": ("run_id", "WANDB_RUN_ID"),
    "resume": ("resume", "WANDB_RESUME"),
    "reinit": ("reinit", "WANDB_REINIT"),
    "fork_from": ("fork_from", "WANDB_FORK_FROM"),
    "resume_from": ("resume_from", "WANDB_RESUME_FROM"),
}


class _Tracker(Callback):
    """Keeps a handle for each open run, and sends what `metrics.jsonl` has that it lacks."""

    library: str  # also the name of its extra and its flag

    def __init__(self) -> None:
        if importlib.util.find_spec(self.library) is None:
            raise InputError(
                f'--{self.library} needs an extra. In a clone: pip install ".[{self.library}]"'
            )
        self._handles: dict[Path, Any] = {}

    def on_start(self, progress: Progress) -> None:
        handle, sent = self._open(progress)
        try:
            for line in run_folder.read_metrics(progress.folder):
                if line["round"] not in sent:
                    self._log(handle, line["round"], _scalars(line))
        except BaseException:
            with suppress(Exception):  # No `on_end` follows, and the first error says more.
                self._close(handle, succeeded=False)
            raise
        self._handles[progress.folder] = handle

    def on_record(self, progress: Progress) -> None:
        line = progress.metrics
        self._log(self._handles[progress.folder], line["round"], _scalars(line))

    def on_end(self, progress: Progress) -> None:
        self._close(self._handles.pop(progress.folder), progress.status in ("finished", "stopped"))

    def _open(self, progress: Progress) -> tuple[Any, Container[int]]:
        """Returns a handle, and the rounds that the tracker has already."""
        raise NotImplementedError

    def _log(self, handle: Any, round: int, scalars: dict[str, float]) -> None:
        raise NotImplementedError

    def _close(self, handle: Any, succeeded: bool) -> None:
        raise NotImplementedError

    def _saved_id(self, folder: Path) -> str | None:
        path = folder / f"{self.library}-id.txt"
        return path.read_text().strip() if path.exists() else None

    def _save_id(self, folder: Path, id: str) -> None:
        run_folder.write_atomically(folder / f"{self.library}-id.txt", f"{id}\n".encode())


class TensorBoard(_Tracker):
    """Writes a run's metrics as scalars, in `tensorboard/` in its folder, as `--tensorboard` does.

    A resumed run writes them afresh, so it shows each round once. It needs the extra
    "tensorboard".
    """

    library = "tensorboard"

    def _open(self, progress: Progress) -> tuple[Any, Container[int]]:
        events = progress.folder / "tensorboard"
        for old in events.glob("events.out.tfevents.*"):
            old.unlink()
        # As an absolute path, no folder's name can be taken for a URL.
        return importlib.import_module("tensorboard.summary").Writer(str(events.absolute())), ()

    def _log(self, handle: Any, round: int, scalars: dict[str, float]) -> None:
        for name, value in scalars.items():
            handle.add_scalar(name, value, round)
        handle.flush()

    def _close(self, handle: Any, succeeded: bool) -> None:
        handle.close()


@dataclass
class _WandbHandle:
    run: Any
    last_round: int


class WeightsAndBiases(_Tracker):
    """Logs a run's options and metrics to Weights & Biases, as `--wandb` does.

    A resumed run goes on under the same id, or under a new one if that run was deleted, and sends
    the rounds that are missing there. It needs the extra "wandb".

    Args:
        **settings: Keywords of `wandb.init`, such as `project`, `group` or `mode="offline"`. They
            overrule the library's environment variables, which overrule the defaults: the project
            "fedjax-act", and the run's folder as the name and the place for files. In a sweep, a
            given id is the start of each run's own.
    """

    library = "wandb"

    def __init__(self, **settings: Any) -> None:
        super().__init__()
        self._settings = settings

    def _open(self, progress: Progress) -> tuple[Any, Container[int]]:
        saved = self._saved_id(progress.folder)
        run = self._start(progress, saved)
        if run.disabled:
            return _WandbHandle(run, 0), ()
        # Its own steps cannot go back, as a run does to its checkpoint.
        run.define_metric("*", step_metric="round")
        self._save_id(progress.folder, run.id)
        last_round = self._last_round(run) if run.id == saved else 0
        return _WandbHandle(run, last_round), range(last_round + 1)

    def _start(self, progress: Progress, saved: str | None) -> Any:
        wandb, folder = importlib.import_module("wandb"), progress.folder
        keywords = {
            "project": wandb.setup().settings.project or _PROJECT,  # Its files can name one.
            "name": folder.resolve().name,
            "dir": folder.absolute(),
            "reinit": "create_new",
            **self._asked_for(),
        }
        keywords["config"] = progress.config | dict(keywords.get("config") or {})
        fresh = uuid.uuid4().hex
        if _is_in_sweep(folder):  # Its runs are open side by side, and cannot share an id.
            keywords["reinit"] = "create_new"
            if given := keywords.pop("id", None):
                fresh = f"{given}-{fresh[:8]}"
        if saved:  # A branch is taken once, and then resumed as any run is.
            keywords.pop("fork_from", None)
        if "resume_from" in keywords:  # It holds the id.
            return self._init(**keywords)
        if "fork_from" not in keywords:
            keywords.setdefault("resume", "allow")
        if "id" in keywords:
            return self._init(**keywords)
        try:
            return self._init(id=saved or fresh, **keywords)
        except wandb.Error as error:
            # Only the server's words tell a deleted run from a failure that may pass.
            if not saved or "previously created and deleted" not in str(error):
                raise
        return self._init(id=fresh, **keywords)

    def _init(self, **keywords: Any) -> Any:
        wandb = importlib.import_module("wandb")
        try:
            return wandb.init(**keywords)
        except wandb.errors.CommError:
            # Its service keeps the id of a failed start, and would refuse the next try as "in use".
            with suppress(Exception):
                wandb.setup().assert_service().inform_finish(keywords["id"])
            raise

    def _asked_for(self) -> dict[str, Any]:
        """Returns the user's choices as keywords, since a default's keyword would overrule them."""
        keywords = {name: value for name, value in self._settings.items() if value is not None}
        settings = keywords.get("settings", {})
        if not isinstance(settings, dict):
            settings = {name: getattr(settings, name) for name in settings.model_fields_set}
        for keyword, (setting, variable) in _WANDB_NAMES.items():
            if value := settings.get(setting) or os.environ.get(variable):
                keywords.setdefault(keyword, value)
        console = os.environ.get("WANDB_CONSOLE") or "off"  # Else it replaces sys.stdout.
        return keywords | {"settings": {"console": console} | settings}

    def _last_round(self, run: Any) -> int:
        if not run.offline:
            return int(run.summary.get("round") or 0)
        # No server can be asked, so each stretch that was closed has left a note by its data.
        notes = Path(run.dir).parents[1].glob(f"*run-*-{glob.escape(run.id)}*/{_LAST_ROUND}")
        return max((int(note.read_text()) for note in notes), default=0)

    def _log(self, handle: Any, round: int, scalars: dict[str, float]) -> None:
        handle.run.log({"round": round, **scalars})
        handle.last_round = round

    def _close(self, handle: Any, succeeded: bool) -> None:
        note = None if handle.run.disabled else Path(handle.run.dir).with_name(_LAST_ROUND)
        handle.run.finish(exit_code=int(not succeeded))
        if note:
            run_folder.write_atomically(note, f"{handle.last_round}\n".encode())


class MLflow(_Tracker):
    """Logs a run's options and metrics to MLflow, as `--mlflow` does.

    A resumed run goes on under the same id, or under a new one if that run was deleted or the
    server has none, and sends the rounds that are missing there. `MLFLOW_RUN_ID` names the run to
    log to, once, or the parent of a sweep's runs. It needs the extra "mlflow".

    Args:
        experiment: Its name. By default that of `MLFLOW_EXPERIMENT_NAME` or
            `MLFLOW_EXPERIMENT_ID`, or else "fedjax-act".
        tracking_uri: By default MLflow's own, which `MLFLOW_TRACKING_URI` sets.
    """

    library = "mlflow"

    def __init__(self, experiment: str | None = None, tracking_uri: str | None = None) -> None:
        super().__init__()
        self._experiment, self._tracking_uri = experiment, tracking_uri

    def _open(self, progress: Progress) -> tuple[Any, Container[int]]:
        mlflow = importlib.import_module("mlflow")
        client, folder = mlflow.MlflowClient(self._tracking_uri), progress.folder
        saved, given = self._saved_id(folder), os.environ.get("MLFLOW_RUN_ID")
        named = _live_run(client, given)
        if given and not named:
            raise InputError(
                f"MLFLOW_RUN_ID is {given}, but MLflow has no such run, or deleted it."
            )
        takes_named = named and not _is_in_sweep(folder)
        run = named if takes_named else _live_run(client, saved)
        run = run or self._create_run(client, folder, parent=named)
        self._save_id(folder, id := run.info.run_id)
        client.update_run(id, status="RUNNING")
        # A parameter cannot change, and the rounds do when a run is extended.
        options = flattened(progress.config)
        client.set_tag(id, "rounds", options.pop("rounds"))
        new = {name: str(value) for name, value in options.items() if name not in run.data.params}
        client.log_batch(id, params=[mlflow.entities.Param(*each) for each in new.items()])
        history = client.get_metric_history(id, "round") if id == saved else []
        if takes_named:
            del os.environ["MLFLOW_RUN_ID"]  # As in `mlflow.start_run`: the next run is another.
        return (client, id), {each.step for each in history}

    def _create_run(self, client: Any, folder: Path, parent: Any) -> Any:
        tags = json.loads(os.environ.get("MLFLOW_RUN_CONTEXT") or "{}")
        if parent:
            experiment = parent.info.experiment_id
            tags["mlflow.parentRunId"] = parent.info.run_id
        else:
            experiment = self._experiment_id(client)
        return client.create_run(experiment, tags=tags, run_name=folder.resolve().name)

    def _experiment_id(self, client: Any) -> str:
        name = self._experiment or os.environ.get("MLFLOW_EXPERIMENT_NAME")
        if not self._experiment and (id := os.environ.get("MLFLOW_EXPERIMENT_ID")):
            if name and name != client.get_experiment(id).name:
                raise InputError(
                    f"MLFLOW_EXPERIMENT_ID is {id}, which is not the experiment {name!r} of "
                    "MLFLOW_EXPERIMENT_NAME. Unset one of them."
                )
            return id
        name = name or _PROJECT
        if client.get_experiment_by_name(name) is None:
            try:
                return client.create_experiment(name)
            except importlib.import_module("mlflow").MlflowException as error:
                if error.error_code != "RESOURCE_ALREADY_EXISTS":  # Another worker may be first.
                    raise
        return client.get_experiment_by_name(name).experiment_id

    def _log(self, handle: Any, round: int, scalars: dict[str, float]) -> None:
        (client, id), now = handle, int(1000 * time.time())
        metric = importlib.import_module("mlflow.entities").Metric
        named = {re.sub(r"[^\w./ -]", "_", name): value for name, value in scalars.items()}
        client.log_batch(
            id, [metric(n, v, now, round) for n, v in {**named, "round": round}.items()]
        )

    def _close(self, handle: Any, succeeded: bool) -> None:
        client, id = handle
        client.set_terminated(id, "FINISHED" if succeeded else "FAILED")


def trackers_of(config: Config, given: Sequence[Callback] = ()) -> list[Callback]:
    """Those that the flags ask for, unless one of the kind is given."""
    return [
        kind()
        for kind in (TensorBoard, WeightsAndBiases, MLflow)
        if getattr(config, kind.library) and not any(isinstance(each, kind) for each in given)
    ]


def _is_in_sweep(folder: Path) -> bool:
    """A sweep locks the folder around its runs, which every worker on every node can see."""
    return lock.has_been_locked(folder.absolute().parent)


def _live_run(client: Any, id: str | None) -> Any:
    """Returns MLflow's run of this id, or None if it surely has none or has deleted it."""
    if not id:
        return None
    try:
        run = client.get_run(id)
    except importlib.import_module("mlflow").MlflowException as error:
        if error.error_code == "RESOURCE_DOES_NOT_EXIST":
            return None
        raise
    return None if run.info.lifecycle_stage == "deleted" else run


def _scalars(line: dict[str, Any]) -> dict[str, float]:
    numbers = {name: v for name, v in line.items() if isinstance(v, int | float)}
    return {name: float(v) for name, v in numbers.items() if name not in ("round", "images")}
