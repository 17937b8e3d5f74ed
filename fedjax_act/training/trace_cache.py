"""Traced programs on the disk, so that a later command need not trace the same round again.

JAX's own cache finds a compiled program by its text, so it cannot spare the tracing. This one
finds the text by all that it was made from. That can be known only while nothing but this package
and its libraries has run. So only the command line uses the cache, until it imports a user's code.
"""

import hashlib
import io
import os
import pickle
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import is_dataclass
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

import jax

from fedjax_act.config.user_code import has_imported_code
from fedjax_act.training.compilation_cache import compilations_folder
from fedjax_act.training.traces import Trace
from fedjax_act.version import IMPORTED_AT, versions

_TRACED_PACKAGES = ("fedjax_act", "jax", "jaxlib", "flax", "optax")
_SOURCE_FILES = (".py", ".h", ".cc", ".so")
_MOST_BYTES = 2 * 10**8
_DIGEST_BYTES = hashlib.sha256().digest_size

_starter: str | None = None  # what started this process, once it may use the cache


def allow() -> None:
    """Lets this process use the cache. Any script that started it becomes part of each key."""
    global _starter
    interpreter_arguments = sys.orig_argv[: len(sys.orig_argv) - len(sys.argv) + 1]
    script = Path(sys.argv[0])
    _starter = repr((interpreter_arguments, script.read_bytes() if script.is_file() else None))


def allow_in_worker() -> None:
    """Lets a worker of a process that `is_allowed` use the cache."""
    global _starter
    _starter = "worker"


def is_allowed() -> bool:
    return _starter is not None and not has_imported_code()


def kept_trace(identity: str, trace: Callable[[], Trace]) -> Trace:
    """Returns the trace that an earlier process kept under `identity`, or else makes it."""
    folder = compilations_folder()
    if not is_allowed() or folder is None or _installed_code() is None:
        return trace()
    key = hashlib.sha256(repr((identity, _starter, _installed_code())).encode()).hexdigest()
    path = folder / "traces" / key
    with suppress(OSError, ValueError):  # It is missing or damaged.
        return _read(path)
    made = trace()
    if _describe_installed_code() == _installed_code():  # Tracing may have imported an edited file.
        with suppress(OSError):  # A cache that cannot be written only costs time.
            _write(path, made)
            _remove_oldest(path.parent)
    return made


def _describe_installed_code() -> str | None:
    """Returns a digest of the code's files, or None if one has changed since it was imported."""
    files = []
    for package in _TRACED_PACKAGES:
        for folder, _, names in os.walk(sys.modules[package].__path__[0]):
            for name in names:
                if name.endswith(_SOURCE_FILES):
                    status = Path(folder, name).stat()
                    # Unlike the time of its last edit, no tool can put this time back.
                    if status.st_ctime >= IMPORTED_AT:
                        return None
                    files.append((folder, name, status.st_size, status.st_ctime_ns))
    libraries = versions(), metadata.version("scipy"), metadata.version("ml_dtypes")
    return hashlib.sha256(repr((sorted(files), libraries)).encode()).hexdigest()


_installed_code = cache(_describe_installed_code)


def _write(path: Path, trace: Trace) -> None:
    content = pickle.dumps(trace)
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as draft:
        draft.write(hashlib.sha256(content).digest() + content)
    Path(draft.name).replace(path)


def _read(path: Path) -> Trace:
    whole = path.read_bytes()
    digest, content = whole[:_DIGEST_BYTES], whole[_DIGEST_BYTES:]
    if hashlib.sha256(content).digest() != digest:
        raise ValueError(f"{path} does not match its checksum.")
    with suppress(OSError):
        path.touch()
    return _TraceReader(io.BytesIO(content)).load()


def _remove_oldest(folder: Path) -> None:
    statuses = {path: path.stat() for path in folder.iterdir()}
    total = 0
    for path in sorted(statuses, key=lambda path: statuses[path].st_mtime, reverse=True):
        total += statuses[path].st_size
        if total > _MOST_BYTES:
            path.unlink(missing_ok=True)


class _TraceReader(pickle.Unpickler):
    """Reads a trace. It looks up the classes of a pytree's nodes, and nothing else."""

    def find_class(self, module: str, name: str) -> Any:
        found = getattr(sys.modules.get(module), name, None)
        if found is jax.tree_util.PyTreeDef or found is jax.tree_util.default_registry:
            return found
        is_record = isinstance(found, type) and (issubclass(found, tuple) or is_dataclass(found))
        if is_record and module.partition(".")[0] in _TRACED_PACKAGES:
            return found
        raise ValueError(f"{module}.{name} is no node of a pytree.")
