"""The `run` command."""

import sys
from collections.abc import Sequence

from fedjax_act.cli.flags import parse_flags
from fedjax_act.config.user_code import UserCode
from fedjax_act.training import exit_codes
from fedjax_act.training.launch import describe_divergence, launch
from fedjax_act.training.progress import Messages, RoundDisplay, say
from fedjax_act.training.request import RunFlags

_DESCRIPTION = (
    "Train one federation. The defaults below are those of --preset=paper. Without --preset, "
    "a run takes clipped, or on a CPU and with no data named, quick."
)


def run(arguments: Sequence[str], program: str) -> int:
    typed = parse_flags(RunFlags, arguments, program, _DESCRIPTION)
    exit_code, _, folder = launch(typed, UserCode(), [RoundDisplay()], Messages())
    if folder is not None and exit_code == exit_codes.DIVERGED:
        say(describe_divergence(folder), file=sys.stderr)
    return exit_code
