"""Room for large arrays: in memory while that lasts, and then in a mapped file."""

import math
import mmap
import os
import shutil
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO

import numpy as np
from numpy.typing import DTypeLike

from fedjax_act.data.sources.download import CACHE_VARIABLE, cache_folder
from fedjax_act.errors import InputError

ALIGNMENT = 64  # bytes. JAX on a CPU uses memory that is aligned so, and makes no copy.
_SHARE = 0.4  # The rest is for the program and the model.
_SMALL = 2**24  # bytes
_in_memory: "weakref.WeakValueDictionary[int, np.ndarray]" = weakref.WeakValueDictionary()
_OWN_GROUPS, _GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def host_memory() -> int | None:
    """Bytes: the machine's, or its container's or job's. None where the system does not tell."""
    if not hasattr(os, "sysconf"):
        return None
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    for path in _limit_files():
        with suppress(OSError, ValueError):
            limits.append(int(path.read_text()))
    return min(limits)


def _limit_files() -> Iterator[Path]:
    """Of this process's control group and all above it. Slurm sets --mem on one in between."""
    for line in _OWN_GROUPS.read_text().splitlines() if _OWN_GROUPS.exists() else ():
        _, controllers, group = line.split(":", 2)
        own = Path(group.lstrip("/"))
        for folder in (own, *own.parents):
            if not controllers:
                yield _GROUPS / folder / "memory.max"
            elif "memory" in controllers.split(","):
                yield _GROUPS / "memory" / folder / "memory.limit_in_bytes"


def allocate(shape: tuple[int, ...], dtype: DTypeLike = np.uint8) -> np.ndarray:
    """An empty array. Its pages take no room until they are written."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    if size > _SMALL and size > _free_memory():
        with scratch_file() as file:
            file.truncate(size)
            return np.ndarray(shape, dtype, mmap.mmap(file.fileno(), size))
    memory = np.empty(size + ALIGNMENT, np.uint8)
    if size > _SMALL:
        _in_memory[id(memory)] = memory
    return memory[-memory.ctypes.data % ALIGNMENT :][:size].view(dtype).reshape(shape)


def scratch_file() -> IO[bytes]:
    """It has no name, so it goes when the process does. /tmp may itself be in memory."""
    cache_folder().mkdir(parents=True, exist_ok=True)
    return tempfile.TemporaryFile(dir=cache_folder())


def mapping_of(array: np.ndarray) -> mmap.mmap | None:
    owner = array.base
    while isinstance(owner, np.ndarray):
        owner = owner.base
    return owner if isinstance(owner, mmap.mmap) else None


def expect_random_reads(array: np.ndarray) -> None:
    """Else the system reads megabytes around each sample of a mapped file."""
    if (mapping := mapping_of(array)) is not None and hasattr(mmap, "MADV_RANDOM"):
        mapping.madvise(mmap.MADV_RANDOM)


def check_fits(needed: int, what: str) -> None:
    """Refuses what neither the memory nor the disk can hold, before any of it is read."""
    if needed > _free_memory():
        folder = next(each for each in (cache_folder(), *cache_folder().parents) if each.exists())
        if needed > (free := shutil.disk_usage(folder).free):
            raise InputError(
                f"{what} need {needed / 1e9:,.1f} GB. That is too much for the memory, and the "
                f"disk of {folder} has {free / 1e9:,.1f} GB free. Set {CACHE_VARIABLE} to a folder "
                "on a larger one."
            )


def _free_memory() -> float:
    return _SHARE * (host_memory() or math.inf) - sum(map(len, list(_in_memory.values())))
