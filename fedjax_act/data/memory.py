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
BLOCK = 2**22  # values. A large array is worked through in such blocks, to keep copies small.
_SHARE = 0.4  # The rest is for the program and the model.
_SMALL = 2**24  # bytes
_in_memory: "weakref.WeakValueDictionary[int, np.ndarray]" = weakref.WeakValueDictionary()
_OWN_GROUPS, _GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def host_memory() -> int | None:
    """Returns the bytes of the machine, container or job, or None if the system does not tell."""
    if not hasattr(os, "sysconf"):
        return None
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    for path in _limit_files():
        with suppress(OSError, ValueError):
            limits.append(int(path.read_text()))
    return min(limits)


def _limit_files() -> Iterator[Path]:
    """Yields the limits of this process's control group and those above, which Slurm uses."""
    if not _OWN_GROUPS.exists():
        return
    for line in _OWN_GROUPS.read_text().splitlines():
        _, controllers, group = line.split(":", 2)
        own = Path(group.lstrip("/"))
        for folder in (own, *own.parents):
            if not controllers:
                yield _GROUPS / folder / "memory.max"
            elif "memory" in controllers.split(","):
                yield _GROUPS / "memory" / folder / "memory.limit_in_bytes"


def allocate(shape: tuple[int, ...], dtype: DTypeLike = np.uint8) -> np.ndarray:
    """Returns an empty, aligned array. Its pages take no room until they are written."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    if size > _SMALL and size > _free_memory():
        with scratch_file() as file:
            file.truncate(size)
            return np.ndarray(shape, dtype, mmap.mmap(file.fileno(), size))
    memory = np.empty(size + ALIGNMENT, np.uint8)
    if size > _SMALL:
        _in_memory[id(memory)] = memory
    start = -memory.ctypes.data % ALIGNMENT
    return memory[start : start + size].view(dtype).reshape(shape)


def allocate_samples(shape: tuple[int, ...], dtype: DTypeLike = np.uint8) -> np.ndarray:
    """Returns an empty array that will be filled at once, and refuses one that cannot be."""
    check_fits(math.prod(shape) * np.dtype(dtype).itemsize, f"samples of shape {shape}")
    return allocate(shape, dtype)


def scratch_file() -> IO[bytes]:
    """Opens a file that goes with the process. It is in the cache, since /tmp may be memory."""
    cache_folder().mkdir(parents=True, exist_ok=True)
    return tempfile.TemporaryFile(dir=cache_folder())


def mapping_of(array: np.ndarray) -> mmap.mmap | None:
    """Returns the mapped file that holds the array, or None if it is in memory."""
    owner = array.base
    while isinstance(owner, np.ndarray):
        owner = owner.base
    return owner if isinstance(owner, mmap.mmap) else None


def expect_random_reads(array: np.ndarray) -> None:
    """Keeps the system from reading megabytes around each sample of a mapped file."""
    mapping = mapping_of(array)
    if mapping is not None and hasattr(mmap, "MADV_RANDOM"):
        mapping.madvise(mmap.MADV_RANDOM)


def row_blocks(array: np.ndarray) -> Iterator[slice]:
    """Yields the array's rows in blocks. What was read of a mapped file does not stay in memory."""
    mapping = None if array.flags.writeable else mapping_of(array)
    rows = max(1, BLOCK // max(1, math.prod(array.shape[1:])))
    for start in range(0, len(array), rows):
        yield slice(start, min(start + rows, len(array)))
        if mapping is not None and hasattr(mmap, "MADV_DONTNEED"):
            mapping.madvise(mmap.MADV_DONTNEED)


def check_fits(needed: int, what: str) -> None:
    """Refuses what neither the memory nor the disk can hold, before any of it is read."""
    if needed > _free_memory():
        folder = next(each for each in (cache_folder(), *cache_folder().parents) if each.exists())
        free = shutil.disk_usage(folder).free
        if needed > free:
            raise InputError(
                f"{what} need {needed / 1e9:,.1f} GB. That is too much for the memory, and the "
                f"disk of {folder} has {free / 1e9:,.1f} GB free. Set {CACHE_VARIABLE} to a folder "
                "on a larger one."
            )


def _free_memory() -> float:
    return _SHARE * (host_memory() or math.inf) - sum(map(len, list(_in_memory.values())))
