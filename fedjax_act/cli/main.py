"""`fedjax-act COMMAND`: choosing the command, and turning how it ended into an exit code."""

import gc
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

import jax

from fedjax_act.cli.analyze import analyze
from fedjax_act.cli.bench import bench
from fedjax_act.cli.export import export
from fedjax_act.cli.recommend import recommend
from fedjax_act.cli.report import report
from fedjax_act.cli.run import run
from fedjax_act.cli.sweep import sweep
from fedjax_act.errors import InputError, check_choice
from fedjax_act.storage.checkpoints import quiet_failures
from fedjax_act.training import trace_cache
from fedjax_act.training.cluster import has_joined
from fedjax_act.training.device import describe_failure, is_out_of_memory
from fedjax_act.training.exit_codes import BAD_INPUT, FAILED, SIGNALLED, code_of
from fedjax_act.training.progress import say
from fedjax_act.training.signals import Interrupted, signals_raised
from fedjax_act.version import __version__

_COMMANDS = {
    "run": run,
    "sweep": sweep,
    "report": report,
    "analyze": analyze,
    "recommend": recommend,
    "bench": bench,
    "export": export,
}
_USAGE = """usage: fedjax-act COMMAND [FLAGS]

  run        train one federation, as in: fedjax-act run --act=tanh
  sweep      train every run of a file, as in: fedjax-act sweep FILE.toml --out DIR
  report     make tables and a page of the runs in a folder: fedjax-act report DIR
  analyze    compare features, weights and landscapes: fedjax-act analyze RUN [RUN ...]
  recommend  choose an activation: fedjax-act recommend --clients=50 --participation=0.2 --alpha=1
  bench      check this device, and find its fastest settings for later runs: fedjax-act bench
  export     take a trained model away: fedjax-act export RUN --out DIR

fedjax-act COMMAND --help lists its flags, and fedjax-act --version gives the version."""


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    gc.freeze()  # Each collection would walk through all that the libraries have defined.
    trace_cache.allow()
    code = execute(sys.argv[1:] if arguments is None else arguments)
    if code > SIGNALLED or has_joined():
        # A normal exit would wait for the round in flight, which XLA cannot cancel, or for a host
        # that is gone.
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(code)
    sys.exit(code)


def execute(arguments: Sequence[str]) -> int:
    try:
        with signals_raised(), quiet_failures():
            return _dispatch(arguments)
    except InputError as error:
        return _complain(f"Error: {error}", BAD_INPUT)
    except Interrupted as signal:
        return _complain(f"Interrupted by {signal}.", code_of(signal))
    except (OSError, MemoryError) as error:
        return _complain(f"Failed: {error}", FAILED)
    except jax.errors.JaxRuntimeError as error:
        if is_out_of_memory(error):
            return _complain(f"Failed: {describe_failure(error)}", FAILED)
        if not has_joined():
            raise
        fix = "Another process may have stopped. Start them all again with --resume."
        return _complain(f"Failed: {str(error).splitlines()[0]} {fix}", FAILED)


def _dispatch(arguments: Sequence[str]) -> int:
    if not arguments:
        return _complain(_USAGE, BAD_INPUT)
    if arguments[0] in ("-h", "--help", "--version"):
        print(__version__ if arguments[0] == "--version" else _USAGE)
        return 0
    if arguments[0].startswith("-"):
        raise InputError(f"A command comes before the flags: fedjax-act run {arguments[0]}")
    command = check_choice("The command", arguments[0], _COMMANDS)
    return _COMMANDS[command](arguments[1:], f"fedjax-act {command}")


def _complain(message: str, code: int) -> int:
    say(message, sys.stderr)
    return code
