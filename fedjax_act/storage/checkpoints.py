"""A run's newest state, kept by Orbax in `checkpoints/<rounds done>`.

Those of `--keep-rounds` go into `checkpoints/kept`, from which nothing is ever removed.
Optimisers' and algorithms' states are stored as numbered leaves, so no class is in the format, and
`contents.json` gives those their names. The clients' tables may have rows only for `client_ids`.
A large table is an `.npy` file, which is mapped and not loaded.

Orbax's `CheckpointManager` would remove the older checkpoint before the new one was read back.
"""

import logging
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Callable, Generator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import jax
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from fedjax_act.errors import InputError
from fedjax_act.federated.loss import Variables
from fedjax_act.federated.state import TABLES, State, tables_of
from fedjax_act.storage import migration
from fedjax_act.storage.client_rows import CompactState, rows_by_client, with_tables
from fedjax_act.storage.contents import (
    CONTENTS,
    checksums,
    leaf_names,
    read_contents,
    write_contents,
)
from fedjax_act.storage.run_folder import CHECKPOINTS, FORMAT_VERSION, SUMMARY
from fedjax_act.trees import PyTree

_NUMBERED = {  # the stored name, and the field of `State`
    "server": "server_optimizer_state",
    "clients": "client_optimizer_state",
    "server_memory": "server_memory",
    "client_memory": "client_memory",
    "server_stages": "server_stage_state",
    "client_transform": "client_transform_state",
    "schedule": "schedule",
    "past_models": "past_models",
}
_TESTED = "tested_variables"
_Result = TypeVar("_Result")
_LARGE = 2**26  # bytes
_KEPT = "kept"
_PLAIN_NAME = re.compile(r"(?!.*\.__lock$)[\w .,=+~-]+")
_REMEDY = "Put back a good copy, or delete it and summary.json to train from the start."


def newest(folder: Path) -> Path | None:
    whole = _whole(folder / CHECKPOINTS)
    return whole[max(whole)] if whole else None


def find(folder: Path, round: int | None) -> Path:
    """Returns a round's checkpoint, or the newest."""
    if round is None:
        if path := newest(folder):
            return path
        raise InputError(f"{folder} has no checkpoint. Repeat the run with --config={folder}.")
    whole = _whole(folder / CHECKPOINTS / _KEPT) | _whole(folder / CHECKPOINTS)
    if round not in whole:
        raise InputError(
            f"{folder} has no checkpoint of round {round}, only of: "
            f"{', '.join(map(str, sorted(whole))) or 'none'}. --keep-rounds makes a run keep more."
        )
    return whole[round]


def save(folder: Path, state: State, options: dict[str, Any] | None = None) -> None:
    """Writes a state of NumPy arrays, and removes older checkpoints once it has been read back."""
    path = folder / CHECKPOINTS / str(int(state.round))
    _write(path, state, options)
    for older in set(_whole(path.parent).values()) - {path}:
        with suppress(OSError):  # Renamed first, so that no reader sees it half gone.
            older.rename(older.with_suffix(".old-tmp"))
    _discard_drafts(path.parent)


def keep(folder: Path, state: State, options: dict[str, Any] | None = None) -> None:
    """Writes a checkpoint that no later one replaces."""
    _write(folder / CHECKPOINTS / _KEPT / str(int(state.round)), state, options)


def read_latest(folder: Path, round: int | None, reader: Callable[[Path], _Result]) -> _Result:
    """Calls `reader` with a round's checkpoint, or the newest, which a run may be replacing."""
    while True:
        path = find(folder, round)
        try:
            return reader(path)
        except InputError:
            if path.exists():
                raise


def read_model(folder: Path, round: int | None = None) -> tuple[int, Variables]:
    """Returns the number of rounds done, and the model that the run tested then."""
    stored = read_latest(folder, round, read)
    return int(stored["round"]), _tested_model(stored)


def read(path: Path) -> dict[str, Any]:
    """Returns a checkpoint's arrays, once they have matched their checksums."""
    with _reporting_damage(path), _safe_from_removal(path) as safe:
        stored = _verified(safe)
        if int(stored["round"]) != int(path.name) or "params" not in stored["variables"]:
            raise ValueError("it holds another round")
        return stored


def newest_contents(folder: Path) -> dict[str, Any]:
    """Returns the newest checkpoint's `contents.json`, or an empty dict if there is none."""
    return read_latest(folder, None, _contents) if newest(folder) else {}


def restore(path: Path, shapes: State) -> State:
    """Returns the state in a checkpoint, and refuses one that is not laid out like `shapes`."""
    names = _contents(path).get("names", {})
    stored = read(path)
    fields = {name: stored[name] for name in ("variables", "round", "key")}
    if shapes.tested_variables is not None:
        fields[_TESTED] = _tested_model(stored)
    for group, field in _NUMBERED.items():
        fields[field] = _field(path, stored, names, group, getattr(shapes, field))
    state = replace(with_tables(shapes, None), diverged=np.False_, **fields)
    ids = stored.get("client_ids")
    any_rows = ids is not None or isinstance(shapes, CompactState)
    if _layout(state, any_rows) != _layout(shapes, any_rows):
        raise _misfit(path, "their arrays differ in name or shape")
    return with_tables(state, tables_of(state), ids)


def read_client_memory(path: Path, shapes: PyTree, client: int, clients: int) -> PyTree:
    """Returns what the rule keeps on one of so many `clients`, which is laid out like `shapes`."""
    names = _contents(path).get("names", {})
    stored = read(path)
    table = _field(path, stored, names, "client_memory", shapes)
    row = (
        rows_by_client(stored["client_ids"], clients)[client] if "client_ids" in stored else client
    )
    return jax.tree.map(lambda column: np.array(column[row]), table)


def _field(
    path: Path, stored: dict[str, Any], names: dict[str, list[str]], group: str, shapes: PyTree
) -> PyTree:
    """Returns one group of numbered leaves as a pytree that is laid out like `shapes`."""
    wanted = leaf_names(shapes)
    numbers = migration.leaf_numbers(stored, group, names.get(group, []), wanted)
    if odd := numbers.keys() ^ wanted:
        field = _NUMBERED[group].replace("_", " ")
        raise _misfit(path, f"{min(odd)} of the {field} is in only one")
    leaves = [stored[group][str(numbers[name])] for name in wanted]
    return jax.tree.structure(shapes).unflatten(leaves)


def _tested_model(stored: dict[str, Any]) -> Variables:
    return stored.get(_TESTED, stored["variables"])


def _contents(path: Path) -> dict[str, Any]:
    with _reporting_damage(path):
        return read_contents(path)


def _misfit(path: Path, problem: str) -> InputError:
    return InputError(
        f"The checkpoint {path} does not fit the run's config.json and code: {problem}. {_REMEDY}"
    )


@contextmanager
def _reporting_damage(path: Path) -> Generator[None]:
    try:
        yield
    except Exception as error:
        problem = _first_line(error)
        raise InputError(f"The checkpoint {path} is damaged ({problem}). {_REMEDY}") from None


def _verified(path: Path) -> dict[str, Any]:
    stored = _load(path)
    if contents := read_contents(path):
        if differences := checksums(stored).items() ^ contents["checksums"].items():
            name, _ = min(differences)
            raise ValueError(f"{name} does not match its checksum")
    elif "format" in stored:  # Only format 1 has neither.
        raise ValueError(f"it lacks its {CONTENTS}")
    return stored


def _stored(state: State) -> dict[str, Any]:
    stored = {"variables": state.variables, "round": state.round, "key": state.key}
    if state.tested_variables is not None:
        stored[_TESTED] = state.tested_variables
    for name, field in _NUMBERED.items():
        if leaves := jax.tree.leaves(getattr(state, field)):
            stored[name] = {str(number): leaf for number, leaf in enumerate(leaves)}
    if isinstance(state, CompactState) and jax.tree.leaves(tables_of(state)):
        stored["client_ids"] = state.client_ids
    return stored


def _layout(state: State, any_rows: bool) -> Any:
    """Returns each array's shape and type. With `any_rows`, the tables' lengths are left out.

    The number of past models is always left out, since it changes from round to round.
    """
    first_axis = 1 if any_rows else 0
    tables = [(leaf.shape[first_axis:], leaf.dtype) for leaf in jax.tree.leaves(tables_of(state))]
    past = [(leaf.shape[1:], leaf.dtype) for leaf in jax.tree.leaves(state.past_models)]
    rest = _stored(replace(with_tables(state, None), past_models=None))
    return tables, past, jax.tree.map(lambda leaf: (leaf.shape, leaf.dtype), rest)


def _checkpointer() -> Any:
    import orbax.checkpoint as orbax  # Slow to import.

    # Among several hosts, the one that writes must not wait for the others.
    me = jax.process_index()
    alone = orbax.options.MultiprocessingOptions(primary_host=me, active_processes={me})
    handler = orbax.PyTreeCheckpointHandler(multiprocessing_options=alone)
    return orbax.Checkpointer(handler, multiprocessing_options=alone)


def _load(path: Path) -> dict[str, Any]:
    view = migration.merged if migration.is_unmerged(path) else _plainly_named
    with view(path) as readable:
        stored = _checkpointer().restore(readable)
    for file in path.glob("*.*.npy"):
        group, number, _ = file.name.split(".")
        stored.setdefault(group, {})[number] = np.load(file, mmap_mode="r", allow_pickle=False)
    return stored


def _store(path: Path, stored: dict[str, Any]) -> None:
    leaves: dict[Any, Any] = flatten_dict(stored, keep_empty_nodes=True)
    small, large = {}, {}
    for place, leaf in leaves.items():
        of_clients = _NUMBERED.get(place[0]) in TABLES
        if of_clients and leaf.nbytes > _LARGE and leaf.dtype.isbuiltin == 1:
            large[place] = leaf
        else:
            small[place] = leaf
    with _plainly_named(path) as plain:
        _checkpointer().save(plain, unflatten_dict(small))
    for (group, number), leaf in large.items():
        np.save(path / f"{group}.{number}.npy", leaf)


@contextmanager
def _safe_from_removal(path: Path) -> Generator[Path]:
    """Yields a copy of a checkpoint whose run may still be going, and so may remove it.

    Orbax fails noisily, from many threads, if files go while it reads. Large tables are linked.
    """
    if path.parent.name == _KEPT or (path.parents[1] / SUMMARY).exists():
        yield path
        return

    def copy(source: str, target: str) -> None:
        if source.endswith(".npy"):
            Path(target).symlink_to(Path(source).absolute())
        else:
            shutil.copyfile(source, target)

    with tempfile.TemporaryDirectory() as folder:
        yield shutil.copytree(path, Path(folder, path.name), copy_function=copy)


@contextmanager
def _plainly_named(path: Path) -> Generator[Path]:
    """Yields a way to `path` without brackets, stars or the like, which Orbax reads as syntax."""
    path = path.absolute()
    if all(_PLAIN_NAME.fullmatch(name) for name in path.parts[1:]):
        yield path
        return
    with tempfile.TemporaryDirectory() as folder:
        link = Path(folder, "link")
        link.symlink_to(path.parent)
        yield link / path.name


@contextmanager
def quiet_failures() -> Generator[None]:
    """Silences what Orbax prints beside the error that it raises, in a process of our own.

    It logs the error from each of its threads, and each unfinished array prints a traceback.
    """
    usual = sys.unraisablehook
    logs = [logging.getLogger(name) for name in ("absl", "asyncio")]

    def below_error(record: logging.LogRecord) -> bool:
        return record.levelno < logging.ERROR

    def hook(lost: Any) -> None:
        if str(lost.exc_value) != "Event loop is closed":
            usual(lost)

    sys.unraisablehook = hook
    for log in logs:
        log.addFilter(below_error)
    try:
        yield
    finally:
        for log in logs:
            log.removeFilter(below_error)
        sys.unraisablehook = usual


def _whole(parent: Path) -> dict[int, Path]:
    """Returns the checkpoints by round. One gets its number as its name only once it is whole."""
    return {int(path.name): path for path in parent.glob("*") if path.name.isdecimal()}


def _write(path: Path, state: State, options: dict[str, Any] | None) -> None:
    if path.exists():
        return
    stored = _stored(state) | {"format": np.array(FORMAT_VERSION, np.int32)}
    names = {group: leaf_names(getattr(state, field)) for group, field in _NUMBERED.items()}
    draft = path.with_suffix(".tmp")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        _discard_drafts(path.parent)
        _store(draft, stored)
        write_contents(
            draft, checksums=checksums(stored), names=names, options=options, format=FORMAT_VERSION
        )
        for written in (*draft.rglob("*"), draft):
            _sync(written)
        _verified(draft)
        draft.rename(path)
        _sync(path.parent)
    except Exception as error:  # Orbax and TensorStore raise several kinds for a full disk.
        _discard_drafts(path.parent)
        raise OSError(f"Could not write {path}: {_first_line(error)}") from error


def _discard_drafts(parent: Path) -> None:
    for draft in parent.glob("[0-9]*tmp*"):  # Orbax's own drafts have such names too.
        shutil.rmtree(draft, ignore_errors=True)


def _sync(path: Path) -> None:
    if os.name == "posix":  # Windows cannot open a folder.
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _first_line(error: Exception) -> str:
    # TensorStore appends its whole specification in brackets.
    return str(error).partition("\n")[0].partition(" [")[0] or type(error).__name__
