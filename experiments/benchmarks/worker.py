"""One side of a benchmark in its own process, so that its memory and threads are its own."""

import importlib
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from typing import Any
from unittest import mock

from workload import peak_gigabytes

_side: Any = None


class Worker:
    """Holds `module.Side(*arguments)`. Each call waits, so two workers never run at once."""

    def __init__(
        self, module: str, *arguments: Any, environment: dict[str, str] | None = None
    ) -> None:
        self._pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        with mock.patch.dict(os.environ, environment or {}):
            self._pool.submit(_create, module, arguments).result()

    def __call__(self, method: str, *arguments: Any) -> Any:
        return self._pool.submit(_call, method, arguments).result()

    def peak_gigabytes(self) -> float:
        return self._pool.submit(peak_gigabytes).result()

    def __enter__(self) -> "Worker":
        return self

    def __exit__(self, *_: object) -> None:
        self._pool.shutdown()


def _create(module: str, arguments: tuple[Any, ...]) -> None:
    global _side
    _side = importlib.import_module(module).Side(*arguments)


def _call(method: str, arguments: tuple[Any, ...]) -> Any:
    return getattr(_side, method)(*arguments)
