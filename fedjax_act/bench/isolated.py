"""Calling a function in a fresh process, which may run out of memory, crash or take too long."""

import tempfile
from collections.abc import Callable
from typing import Any, TypeVar

from fedjax_act.data.sources.download import CACHE_VARIABLE
from fedjax_act.errors import InputError
from fedjax_act.nn.kernels.build import FOLDER_VARIABLE, kernel_folder
from fedjax_act.training.processes import Send, Worker, WorkerDied

_Result = TypeVar("_Result")


class Failed(OSError):
    """The call raised an error, took too long or lost its process."""


def isolated(
    function: Callable[..., _Result], *arguments: Any, seconds: float | None = None
) -> _Result:
    """Returns `function(*arguments)` from a new process, which is killed after `seconds`."""
    # The cache starts empty, since what an earlier bench chose must not steer this one.
    with tempfile.TemporaryDirectory() as cache:
        environment = {CACHE_VARIABLE: cache, FOLDER_VARIABLE: str(kernel_folder())}
        worker = Worker(_call, function, arguments, environment=environment)
        try:
            return worker.receive(seconds)
        except TimeoutError:
            raise Failed(f"it was stopped after {seconds:.0f} s") from None
        except WorkerDied as error:
            raise Failed(f"its {error}") from None
        finally:
            worker.kill()


def _call(send: Send, function: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
    try:
        send(function(*arguments))
    except InputError as error:
        send(error)
    except Exception as error:
        send(Failed(str(error).partition("\n")[0] or type(error).__name__))
