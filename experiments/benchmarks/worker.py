"""One side of a benchmark in its own process, so that its memory and threads are its own."""

import importlib
import os
import subprocess
import sys
import traceback
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection, Pipe
from typing import Any

import psutil
from workload import peak_gigabytes


class SideError(Exception):
    pass


class Worker:
    """Holds `module.Side(*arguments)`. Each call waits, so two workers never run at once.

    A module that must own its process's loop has `serve(answer, *arguments)` instead, and calls
    `answer` with its side from there.
    """

    def __init__(
        self,
        module: str,
        *arguments: Any,
        environment: dict[str, str],
        prefix: Sequence[str] = (),
        script: str = __file__,
    ) -> None:
        self._connection, theirs = Pipe()
        with theirs:
            self._process = subprocess.Popen(
                [*prefix, sys.executable, script, module, str(theirs.fileno())],
                env=os.environ | environment,
                pass_fds=[theirs.fileno()],
            )
        try:
            self._ask(arguments)
        except BaseException:
            self._kill()
            raise

    def __call__(self, method: str, *arguments: Any) -> Any:
        return self._ask((method, arguments))

    def peak_gigabytes(self) -> float:
        """Returns the process's peak plus its children's memory, with shared pages counted once."""
        children = psutil.Process(self._process.pid).children(recursive=True)
        return self._ask(None) + sum(child.memory_full_info().pss for child in children) / 1e9

    def __enter__(self) -> "Worker":
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        if error:  # It may be in the middle of a long compilation.
            self._kill()
        self._connection.close()
        self._process.wait()

    def _kill(self) -> None:
        if self._process.poll() is None:
            kill_descendants(self._process.pid)
            self._process.kill()

    def _ask(self, request: Any) -> Any:
        try:
            self._connection.send(request)
            reply = self._connection.recv()
        except (EOFError, ConnectionError):
            raise SideError("The side's process ended. Its message is above.") from None
        if isinstance(reply, SideError):
            raise reply
        return reply


def kill_descendants(pid: int) -> None:
    for process in psutil.Process(pid).children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            process.kill()


def _answer(connection: Connection, side: Any) -> None:
    reply = None
    while True:
        try:
            connection.send(reply)
            request = connection.recv()
        except (EOFError, BrokenPipeError):
            return
        try:
            reply = peak_gigabytes() if request is None else getattr(side, request[0])(*request[1])
        except Exception:
            reply = SideError(traceback.format_exc())


def _main(name: str, descriptor: str) -> None:
    connection = Connection(int(descriptor))
    module = importlib.import_module(name)
    answer = partial(_answer, connection)
    arguments = connection.recv()
    if hasattr(module, "serve"):
        module.serve(answer, *arguments)
    else:
        answer(module.Side(*arguments))


if __name__ == "__main__":
    # By its own name, so that both processes mean the same class by `SideError`.
    importlib.import_module("worker")._main(*sys.argv[1:])
