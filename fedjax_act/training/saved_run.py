"""Run folders, loaded for the user's own code."""

import os
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, overload

import flax.linen as nn
import numpy as np

from fedjax_act.config.arguments import flattened
from fedjax_act.config.assembly import network_of
from fedjax_act.config.config import Config
from fedjax_act.config.parts.clients import hold_out_client_tests
from fedjax_act.config.parts.data import Form, Scaling, load_data, reading_of, scaling_of
from fedjax_act.config.settle import resolve
from fedjax_act.config.user_code import CODE_OPTIONS, UserCode
from fedjax_act.data.dataset import Dataset
from fedjax_act.data.encoding import Encoding
from fedjax_act.data.sources.in_memory import as_dataset, as_held
from fedjax_act.data.sources.registry import read_dataset
from fedjax_act.errors import InputError, naming_arguments
from fedjax_act.federated.loss import Variables
from fedjax_act.nn.inputs import Standardized
from fedjax_act.storage import checkpoints, run_folder
from fedjax_act.storage.stored_run import open_run
from fedjax_act.tasks.task import LOSS
from fedjax_act.training.client_models import find_client, read_client_model


@dataclass(frozen=True, kw_only=True, repr=False)
class SavedRun:
    """One run, as `run` and `load_run` return it.

    Attributes:
        config: Every option, by the flag's name with underscores.
        metrics: A dict for each round: its line of `metrics.jsonl`.
        summary: `summary.json`, with "status", and "final_NAME" for each metric. None while
            the run is going, or after it was killed.
        variables: The model that the server tests, as NumPy arrays. None without a checkpoint.
        round: The number of rounds that `variables` has had.
        folder: Where the run is.
    """

    config: dict[str, Any]
    metrics: list[dict[str, Any]]
    summary: dict[str, Any] | None
    variables: Variables | None
    round: int | None
    folder: Path | None = None
    _outputs: int | None = None
    _about: dict[str, Any] = field(default_factory=dict)  # as `SavedConfig.about`
    _objects: dict[str, Any] = field(default_factory=dict, init=False, compare=False)

    @naming_arguments()
    def dataset(self) -> Dataset:
        """Loads the run's data again, with the splits that the run had.

        Raises:
            InputError: The data has moved, or it was passed from Python.
        """
        config = resolve(Config(**self.config))
        return hold_out_client_tests(config, load_data(config), UserCode())

    @naming_arguments()
    def encode(self, rows: Iterable[Mapping[str, Any] | Sequence[Any]]) -> np.ndarray:
        """Turns raw rows of a table into the features that the run's model takes.

        Args:
            rows: Each is a dict of cells by column, or a list with a cell for each input.

        Raises:
            InputError: The run was not trained on a table's columns, or a row does not fit them.
        """
        described = self._about.get("input", {}).get("encoding")
        if described is None:
            raise InputError(
                "This run recorded no table's columns. Its model takes samples as they are."
            )
        return Encoding.from_description(described).encode(rows)

    def model(self, dataset: Dataset | None = None) -> nn.Module:
        """Rebuilds the run's network behind its standardisation, for `evaluate`.

        This imports a model or an activation of your own.

        Args:
            dataset: The data set that the run trained on. Only a run of format 1 or 2, or a dry
                run, needs it, and loads it if it is left out.
        """
        config = resolve(Config(**self.config))
        if isinstance(dataset, Dataset):
            _warn_of_other_holdout(config, dataset)
        if sample := self._about.get("input"):
            shape, classes = tuple(sample["shape"]), len(self._about["class_names"])
            scaling = Scaling(tuple(sample["mean"]), tuple(sample["deviation"]))
        else:
            dataset = self.dataset() if dataset is None else _as_read(dataset, config)
            shape = dataset.train["x"].shape[1:]
            classes = 2 if config.positive else len(config.classes or dataset.class_names)
            scaling = scaling_of(config, dataset)
        form = Form(shape, classes, self._outputs or classes)
        return Standardized(network_of(config, form, UserCode(self._objects)), *scaling)

    @naming_arguments()
    def client_variables(self, client: int | str, dataset: Dataset | None = None) -> Variables:
        """Returns the model with which one client is tested, as NumPy arrays.

        It is `variables`, unless clients have models of their own, as under FedPer. In that case
        this imports a rule of your own. A client that trains before its test, as under
        `--fine-tune-epochs`, does so again here. FedProto's prototypes are not among the variables.

        Args:
            client: The client's number, from 0, or its name in the data.
            dataset: The data that the run was given. Only a client that trains needs it, and it is
                loaded if it is left out.

        Raises:
            InputError: The run has no such client, or no checkpoint.
        """
        if self.folder is None:
            raise InputError("This run has not trained, so its clients have no models.")
        run = open_run(self.folder)
        number = find_client(run, client).number
        config, code = resolve(run.config), UserCode(self._objects)

        def data() -> Dataset:
            return load_data(config, code) if dataset is None else _as_read(dataset, config)

        return read_client_model(run, number, self.round, code, data).variables

    def __repr__(self) -> str:
        summary = self.summary or {}
        final = f"final_{summary.get('score', LOSS)}"
        folder = None if self.folder is None else str(self.folder)
        return (
            f"SavedRun(folder={folder!r}, round={self.round}, status={summary.get('status')!r}, "
            f"{final}={summary.get(final)})"
        )


class SavedRuns(Sequence[SavedRun]):
    """Many runs, as `run_sweep` and `load_runs` return them. Each is read when you ask for it.

    Attributes:
        folders: Where the runs are.
    """

    folders: list[Path]

    def __init__(self, folders: Sequence[Path], objects: dict[str, Any] | None = None) -> None:
        self.folders, self._objects = list(folders), objects or {}

    def rows(self) -> list[dict[str, Any]]:
        """Returns a flat dict for each run, as `pandas.DataFrame` takes them. It reads no weights.

        A row has the "folder"; every option, with arguments as in "algorithm_args.alpha"; the
        "status" and "rounds_done"; "final_NAME" and "best_NAME" for each of the task's metrics;
        whether it ended "at_chance"; the checksums of the user's "code"; and the last value of
        all that the run logs. Shares are from 0 to 1.
        """
        return [_row(folder) for folder in self.folders]

    def __len__(self) -> int:
        return len(self.folders)

    @overload
    def __getitem__(self, index: int) -> SavedRun: ...
    @overload
    def __getitem__(self, index: slice) -> "SavedRuns": ...
    def __getitem__(self, index: int | slice) -> "SavedRun | SavedRuns":
        if isinstance(index, slice):
            return SavedRuns(self.folders[index], self._objects)
        return with_objects(load_run(self.folders[index]), self._objects)

    def __repr__(self) -> str:
        return f"SavedRuns({len(self)} runs)"


@naming_arguments()
def load_run(folder: str | os.PathLike[str], *, round: int | None = None) -> SavedRun:
    """Reads one run's options, metrics and weights. It imports none of the run's code.

    Args:
        folder: The run's folder.
        round: One of the run's `--keep-rounds`, whose weights to read. By default the newest.

    Raises:
        InputError: The folder holds no run, or one of its files is damaged.
    """
    run = open_run(Path(folder).expanduser())
    rounds_done = variables = None
    if round is not None or checkpoints.newest(run.folder):
        rounds_done, variables = checkpoints.read_model(run.folder, round)
    return SavedRun(
        config=asdict(run.config),
        metrics=run.lines,
        # A summary that does not say whose values it holds has the server's.
        summary=None if run.summary is None else run.standing | {"by_clients": False} | run.summary,
        variables=variables,
        round=rounds_done,
        folder=run.folder,
        _outputs=run.saved.outputs,
        _about=run.saved.about,
    )


def load_runs(*folders: str | os.PathLike[str]) -> SavedRuns:
    """Finds every run under the folders, at any depth. It warns of damaged ones, and skips them.

    Raises:
        InputError: No run is there.
    """
    found, damaged, seen = [], [], set()
    for root in (Path(folder).expanduser() for folder in folders):
        for folder in run_folder.find_runs(root, seen, damaged):
            try:
                _row(folder)
                found.append(folder)
            except (InputError, OSError) as error:
                damaged.append(str(error))
    for problem in damaged:
        warnings.warn(f"Passing over {problem}", stacklevel=2)
    if not found:
        raise InputError(f"No run could be read under {', '.join(map(str, folders)) or 'nothing'}.")
    return SavedRuns(found)


def with_objects(run: SavedRun, objects: dict[str, Any]) -> SavedRun:
    """Lets the run's methods find the model, the rule and other code that came as an object."""
    names = (run.config.get(option) for option in CODE_OPTIONS)
    run._objects.update({name: objects[name] for name in names if name in objects})
    return run


def _as_read(dataset: Any, config: Config) -> Dataset:
    """Returns data that Python passes, in the form in which the run read it."""
    if isinstance(dataset, Dataset):
        return as_dataset(dataset, lambda news: None)
    return read_dataset(as_held(dataset), lambda news: None, **reading_of(config))


def _warn_of_other_holdout(config: Config, dataset: Dataset) -> None:
    seed = reading_of(config)["holdout_seed"]
    if config.holdout_seed is None and dataset.held_out and dataset.holdout_seed != seed:
        warnings.warn(
            f"This data's test split was drawn by seed {dataset.holdout_seed} and the run's by "
            f"{seed}, so the run has trained on some of it. Use run.dataset() instead.",
            stacklevel=3,
        )


def _row(folder: Path) -> dict[str, Any]:
    run = open_run(folder)
    row = {
        "folder": str(folder),
        **flattened(vars(resolve(run.config))),
        "status": run.status,
        "rounds_done": len(run.lines),
        **run.standing,
        "at_chance": run.at_chance,
        "code": " ".join("+".join(each) for each in run.saved.checksums.values()) or None,
    }
    last = {name: value for line in run.lines for name, value in line.items()}
    of_one_round = ("round", "images", "seconds", "diverged_clients")
    return row | {name: v for name, v in last.items() if name not in (*row, *of_one_round)}
