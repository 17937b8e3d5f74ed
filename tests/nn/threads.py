"""Checking that a result does not depend on XLA's number of threads."""

import os
import subprocess
import sys

_COUNT_THREADS = """
import pathlib
print(sum("Eigen" in path.read_text() for path in pathlib.Path("/proc/self/task").glob("*/comm")))
"""


def assert_same_on_any_threads(program):
    """Runs a program, which prints one word, on one thread and on seven."""

    def run(threads):
        settings = os.environ | {"PJRT_NPROC": threads, "FEDJAX_ACT_KERNELS": "compiled"}
        command = [sys.executable, "-c", program + _COUNT_THREADS]
        return subprocess.check_output(command, env=settings, text=True).split()

    (first, few), (second, many) = run("1"), run("7")
    assert int(few) < 7 <= int(many)
    assert first == second
