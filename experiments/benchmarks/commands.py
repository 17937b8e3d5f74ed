"""Timing whole `fedjax-act` commands on made-up images."""

import json
import multiprocessing
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from workload import jax_on

IMAGE = 32, 32, 3
_BLOCK = 100_000  # images that are made at a time


class Cost(NamedTuple):
    seconds: float
    peak_bytes: int
    processor_seconds: float  # of all its threads and workers
    printed: list[tuple[float, str]]  # each line, with the seconds that had passed


def start(
    *arguments: object, cache: Path, device: str = "cpu", stdout: int = subprocess.DEVNULL
) -> subprocess.Popen[bytes]:
    """Starts one `fedjax-act` command, whose compilations go to `cache`."""
    program = [sys.executable, "-c", "from fedjax_act.cli.main import main; main()"]
    environment = os.environ | jax_on(device) | {"JAX_COMPILATION_CACHE_DIR": str(cache)}
    return subprocess.Popen([*program, *map(str, arguments)], env=environment, stdout=stdout)


def command(*arguments: object, cache: Path) -> Cost:
    """Runs one `fedjax-act` command on the CPU, and returns its cost."""
    started, process = time.perf_counter(), start(*arguments, cache=cache, stdout=subprocess.PIPE)
    with process.stdout as output:
        printed = [(time.perf_counter() - started, line.decode()) for line in output]
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"This command failed: fedjax-act {' '.join(map(str, arguments))}")
    unit = 1 if sys.platform == "darwin" else 1024
    seconds, processor_seconds = time.perf_counter() - started, usage.ru_utime + usage.ru_stime
    return Cost(seconds, usage.ru_maxrss * unit, processor_seconds, printed)


def write_images(
    path: Path, count: int, image: tuple[int, ...] = IMAGE, **arrays: np.ndarray
) -> None:
    """Writes random images from another process, as a child's peak memory starts from ours."""
    writer = multiprocessing.Process(target=_write_images, args=(path, count, image, arrays))
    writer.start()
    writer.join()


def _write_images(path: Path, count: int, image: tuple[int, ...], arrays: dict) -> None:
    random = np.random.default_rng(0)
    for split, rows in (("train", count), ("test", 100)):
        # Mapped, since they may be more than the memory holds.
        pixels = np.memmap(path.with_suffix(f".{split}"), np.uint8, "w+", shape=(rows, *image))
        Path(pixels.filename).unlink()
        for block in np.array_split(pixels, rows // _BLOCK + 1):
            block[:] = random.integers(256, size=block.shape, dtype=np.uint8)
        arrays |= {f"x_{split}": pixels, f"y_{split}": random.integers(10, size=rows)}
    np.savez(path, **arrays)


def metrics(run: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


def round_seconds(run: Path) -> float:
    return statistics.median(line["seconds"] for line in metrics(run))
