"""The files of a run. Each is strict JSON, and is whole whenever the process ends."""

import itertools
import json
import os
import platform
import time
from dataclasses import asdict
from importlib import metadata
from pathlib import Path
from typing import Any

from fedjax_act.data.dataset import checksum
from fedjax_act.data.partition import class_counts
from fedjax_act.errors import InputError, check_whole, suggestion
from fedjax_act.study.config import OPTIONS, Config
from fedjax_act.study.device import describe_device
from fedjax_act.study.experiment import Experiment
from fedjax_act.version import __version__

FORMAT_VERSION = 1
CONFIG, PARTITION, METRICS = "config.json", "partition.json", "metrics.jsonl"
SUMMARY, CURVES = "summary.json", "curves.png"

_RECORDED = ("format_version", "preset", "versions", "device", "data_checksum")
_LIBRARIES = ("jax", "jaxlib", "flax", "optax", "numpy")


def check_unused(folder: Path) -> None:
    try:
        existing = next(path for path in (folder, *folder.absolute().parents) if path.exists())
        if existing == folder and (folder.is_file() or any(folder.iterdir())):
            raise _in_use(folder)
        if not existing.is_dir() or not os.access(existing, os.W_OK):
            raise _unusable(folder, f"{existing} is not a folder that you can write")
    except OSError as error:
        raise _unusable(folder, error.strerror) from None


def claim(folder: Path | None, config: Config) -> Path:
    """Make `folder`, or a new one under runs/, this run's own."""
    if folder is not None:
        check_unused(folder)
        if not _try_to_claim(folder):
            raise _in_use(folder)
        return folder
    name = (
        f"{Path(config.dataset).stem}-{config.model}-{config.act}-{time.strftime('%Y%m%d-%H%M%S')}"
    )
    suffixes = itertools.chain([""], (f"-{number}" for number in itertools.count(2)))
    return next(filter(_try_to_claim, (Path("runs", name + suffix) for suffix in suffixes)))


def write_setup(folder: Path, experiment: Experiment, preset: str | None) -> None:
    versions = {"fedjax_act": __version__, "python": platform.python_version()}
    dataset = experiment.dataset
    record = {
        "format_version": FORMAT_VERSION,
        "preset": preset,
        **asdict(experiment.config),
        "versions": versions | {name: metadata.version(name) for name in _LIBRARIES},
        "device": describe_device() | asdict(experiment.tuning),
        "data_checksum": checksum(dataset),
    }
    write_json(folder / CONFIG, record)
    counts = class_counts(experiment.clients, dataset.train["y"], len(dataset.class_names))
    write_json(folder / PARTITION, {"class_counts": counts.tolist()}, indent=None)


def write_json(path: Path, content: Any, indent: int | None = 2) -> None:
    write_atomically(path, (json.dumps(content, indent=indent, allow_nan=False) + "\n").encode())


def write_atomically(path: Path, content: bytes) -> None:
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def append_metrics(folder: Path, line: dict[str, Any]) -> None:
    text = json.dumps(line, allow_nan=False) + "\n"
    path = folder / METRICS
    whole_lines = path.stat().st_size
    try:
        with path.open("ab") as file:
            file.write(text.encode())
    except OSError:
        os.truncate(path, whole_lines)  # A full disk must not leave half a line.
        raise


def read_metrics(folder: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in (folder / METRICS).read_bytes().splitlines()]


def read_config(path: Path) -> tuple[Config, str | None]:
    """The options in a `config.json` or its run folder, and the checksum of that run's data."""
    try:
        path = path / CONFIG if path.is_dir() else path
        return _parse_config(json.loads(path.read_bytes(), object_pairs_hook=_by_usual_name))
    except OSError as error:
        problem = f"{error.strerror}. Give the path of a run's {CONFIG}."
    except InputError as error:
        problem = str(error)
    except (ValueError, RecursionError) as error:
        problem = f"it is not valid JSON ({error}). Mend it, or give a run's own {CONFIG}."
    raise InputError(f"--config {path}: {problem}")


def _by_usual_name(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    record = {}
    for key, value in pairs:
        name = key.strip().lower().replace("-", "_")
        if name in record:
            raise InputError(f"it gives {name} twice. Keep one.")
        record[name] = value
    return record


def _parse_config(record: Any) -> tuple[Config, str | None]:
    if not isinstance(record, dict):
        raise InputError('it must hold options by name, such as {"act": "tanh"}.')
    version = check_whole("format_version", record.get("format_version", FORMAT_VERSION))
    if version > FORMAT_VERSION:
        raise InputError(
            f"it has format {version}, and this release reads up to {FORMAT_VERSION}. "
            "Upgrade fedjax-act."
        )
    for key in record:
        if key not in OPTIONS and key not in _RECORDED:
            raise InputError(
                f"{key!r} is not an option.{suggestion(key, OPTIONS) or ' Remove it.'}"
            )
    options = {key: value for key, value in record.items() if key in OPTIONS}
    return Config(**options), record.get("data_checksum")


def _try_to_claim(folder: Path) -> bool:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise _unusable(folder, error.strerror) from None
    try:
        (folder / METRICS).touch(exist_ok=False)  # Of two runs that race here, one wins.
    except FileExistsError:
        return False
    except OSError as error:
        raise _unusable(folder, error.strerror) from None
    return True


def _in_use(folder: Path) -> InputError:
    return InputError(
        f"--out {folder} is not empty, and a run never overwrites anything. Name a new folder."
    )


def _unusable(folder: Path, reason: str | None) -> InputError:
    return InputError(
        f"Cannot write the run to {folder}: {reason}. Name another folder with --out."
    )
