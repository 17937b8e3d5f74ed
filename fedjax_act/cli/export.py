"""The `export` command."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from fedjax_act.cli.flags import Positional, parse_flags
from fedjax_act.config import checks
from fedjax_act.config.options import option
from fedjax_act.errors import InputError
from fedjax_act.training import exit_codes
from fedjax_act.training.export import export_run
from fedjax_act.training.progress import Messages

_DESCRIPTION = (
    "Write a run's model as safetensors, with its classes and preprocessing, and as a jax.export "
    "function of any batch size."
)


@dataclass(frozen=True, kw_only=True)
class ExportFlags:
    run: Positional[tuple[str, ...]] = option((), checks.each(checks.path), "The run's folder.")
    out: str | None = option(None, checks.path, "A new folder. Left out: export/ in the run's.")
    round: int | None = option(
        None, checks.whole(0), "One of the run's --keep-rounds. None: the newest."
    )
    client: str | None = option(
        None, checks.name, "Export this client's model. Give its name, or its number from 0."
    )
    server: bool = option(
        False, checks.switch, "Export the server's model although clients have their own."
    )
    merge: bool = option(
        True, checks.switch, "Merge LoRA's adapters into the weights, or write only what trained."
    )
    allow_changed_code: bool = option(
        False, checks.switch, "Export although your model has been edited since it trained."
    )


def export(arguments: Sequence[str], program: str) -> int:
    flags = ExportFlags(**parse_flags(ExportFlags, arguments, program, _DESCRIPTION))
    if len(flags.run) != 1:
        raise InputError(f"Name one run's folder, as in: {program} RUN --out DIR")
    if flags.client is not None and flags.server:
        raise InputError("--client and --server name two models. Keep one.")
    folder = Path(flags.run[0]).expanduser()
    out = Path(flags.out).expanduser() if flags.out else folder / "export"
    export_run(
        folder,
        out,
        flags.round,
        flags.allow_changed_code,
        Messages(),
        client=flags.client,
        server=flags.server,
        merge=flags.merge,
    )
    return exit_codes.FINISHED
