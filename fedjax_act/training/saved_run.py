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
from fedjax_act.config.config import Config
from fedjax_act.config.form import recorded_form
from fedjax_act.config.parts.clients import hold_out_client_tests
from fedjax_act.config.parts.data import load_data, read_as_run, reading_of, scaling_of
from fedjax_act.config.settle import resolve
from fedjax_act.config.user_code import CODE_OPTIONS, UserCode
from fedjax_act.data.dataset import Dataset
from fedjax_act.data.encoding import Encoding
from fedjax_act.data.sources.in_memory import as_dataset, as_held
from fedjax_act.data.sources.positive import TWO_CLASSES
from fedjax_act.data.tokenizer import read_tokenizer
from fedjax_act.errors import InputError, naming_arguments
from fedjax_act.federated.loss import Variables
from fedjax_act.storage import checkpoints, run_folder
from fedjax_act.storage.stored_run import open_run
from fedjax_act.tasks.task import LOSS
from fedjax_act.training.client_models import find_client, read_client_model
from fedjax_act.training.setup_and_summary import describe_input
from fedjax_act.training.stored_model import stored_model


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
    _checksums: dict[str, list[str]] = field(default_factory=dict, compare=False)
    _objects: dict[str, Any] = field(default_factory=dict, init=False, compare=False)

    @naming_arguments()
    def dataset(self) -> Dataset:
        """Loads the run's data again, with the splits that the run had.

        Raises:
            InputError: The data has moved, or it was passed from Python.
        """
        config = resolve(Config(**self.config))
        code = UserCode(self._objects)
        return hold_out_client_tests(config, load_data(config, code), code)

    @naming_arguments()
    def encode(self, rows: Iterable[Mapping[str, Any] | Sequence[Any]]) -> np.ndarray:
        """Turns raw rows of a table, or texts, into the samples that the run's model takes.

        Args:
            rows: Each is a dict of cells by column, a list with a cell for each input, or a text.
                A text is cut or padded to the length of the run's samples.

        Raises:
            InputError: The run was not trained on a table's columns or on text, or a row does not
                fit them.
        """
        if self.folder and "vocabulary" in self._about.get("input", {}):
            texts: list[Any] = list(rows)
            if isinstance(rows, str) or not all(isinstance(text, str) for text in texts):
                raise InputError("This run's model takes text. Give a list of texts.")
            tokenizer = read_tokenizer(str(self.folder))
            return tokenizer.rows(tokenizer.encode(texts), *self._about["input"]["shape"])
        described = self._about.get("input", {}).get("encoding")
        if described is None:
            raise InputError(
                "This run recorded no table's columns. Its model takes samples as they are."
            )
        return Encoding.from_description(described).encode(rows)

    def model(self, dataset: Dataset | None = None) -> nn.Module:
        """Rebuilds the run's network behind its standardisation, for `evaluate`.

        This imports a model or an activation of your own. Under `--lora`, it reads the frozen
        weights of `--init` again.

        Args:
            dataset: The data set that the run trained on. Only a run of format 1 or 2, or a dry
                run, needs it, and loads it if it is left out.
        """
        config = resolve(Config(**self.config))
        if isinstance(dataset, Dataset):
            _warn_of_other_holdout(config, dataset)
        about, code = self._about, UserCode(self._objects)
        if not about.get("input"):
            dataset = self.dataset() if dataset is None else _as_read(dataset, config, code)
            names = TWO_CLASSES if config.positive else config.classes or dataset.class_names
            sample = describe_input(dataset, scaling_of(config, dataset))
            about = {"input": sample, "class_names": names}
        form = recorded_form(about, self._outputs)
        return stored_model(config, form, about["input"], self._checksums, code)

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
            return load_data(config, code) if dataset is None else _as_read(dataset, config, code)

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
        _checksums=run.saved.checksums,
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


def _as_read(dataset: Any, config: Config, code: UserCode) -> Dataset:
    """Returns data that Python passes, in the form in which the run read it."""
    if isinstance(dataset, Dataset):
        return as_dataset(dataset, lambda news: None)
    return read_as_run(config, as_held(dataset), code)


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
