"""Starting commands, and comparing what they wrote."""

import json
import os
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import chex
import jax
import psutil
import pytest

import fedjax_act as fa

MAIN = "from fedjax_act.cli.main import main; main()"


def read(folder, name):
    text = (folder / name).read_text()
    if name == "metrics.jsonl":
        return [json.loads(line, parse_constant=pytest.fail) for line in text.splitlines()]
    return json.loads(text, parse_constant=pytest.fail)


def without_times(folder):
    return [line | {"seconds": 0} for line in read(folder, "metrics.jsonl")]


def contents(folder):
    files = (path for path in folder.rglob("[!.]*") if path.is_file())
    return {path.relative_to(folder): path.read_bytes() for path in files}


def assert_same_run(folder, reference, tolerance=0):
    """Identical, or with a tolerance, equal but for rounding."""
    near_zero = 0
    if jax.default_backend() != "cpu":  # Its sums vary in order, and `started` takes the CPU.
        tolerance = max(tolerance, 1e-4)
        near_zero = 1e-6  # The deviation of equal accuracies is 0, or only rounding.
    ours, theirs = fa.load_run(folder), fa.load_run(reference)
    assert (ours.round, ours.summary["status"]) == (theirs.round, theirs.summary["status"])
    for line, expected in zip(without_times(folder), without_times(reference), strict=True):
        for name in [name for name, value in expected.items() if not isinstance(value, float)]:
            assert line.pop(name) == expected.pop(name)
        assert line == pytest.approx(expected, rel=tolerance, abs=near_zero)
    chex.assert_trees_all_close(ours.variables, theirs.variables, rtol=0, atol=tolerance)


@contextmanager
def started(*arguments, prefix=(), before="", **environment):
    """The command on the CPU, in a process that does not outlive the block.

    `before` is Python that runs first.
    """
    with subprocess.Popen(
        [*prefix, sys.executable, "-c", f"{before}\n{MAIN}", *map(str, arguments)],
        env=os.environ | {"JAX_PLATFORMS": "cpu"} | environment,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            yield process
        finally:
            for child in descendants(process):
                with suppress(psutil.NoSuchProcess):
                    child.kill()
            process.kill()


def on_cpu_devices(program, devices=2):
    result = subprocess.run(
        [sys.executable, "-c", program],
        env=os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(devices)},
        cwd=Path(__file__).parents[1],
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr


def descendants(process):
    # Once a process has been waited for, its number may be a stranger's.
    return [] if process.poll() is not None else psutil.Process(process.pid).children(True)


def finish(process, code=0):
    errors = process.communicate(timeout=150)[1]
    assert process.returncode == code, errors
    assert "Traceback" not in errors, errors
    return errors


def wait_for(condition, process):
    deadline = time.monotonic() + 150
    while not (found := condition()):
        assert process.poll() is None, process.communicate()[1]
        assert time.monotonic() < deadline
        time.sleep(0.002)
    return found


def rounds_logged(folder):
    path = folder / "metrics.jsonl"
    return path.read_bytes().count(b"\n") if path.exists() else 0
