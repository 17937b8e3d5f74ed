"""The flags of `run`: a preset or a saved config first, then what the user typed."""

import argparse
import contextlib
from collections.abc import Sequence
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

import jax
import tyro
from tyro.constructors import ConstructorRegistry, PrimitiveConstructorSpec, PrimitiveTypeInfo

from fedjax_act.errors import InputError, suggestion
from fedjax_act.study import checks
from fedjax_act.study.config import OPTIONS, Config, flag_of, option
from fedjax_act.study.presets import PRESETS, preset_config
from fedjax_act.study.resolve import unresolve
from fedjax_act.study.run_folder import read_config

_HELP = {"-h", "--help"}
_DESCRIPTION = (
    "Train one federation. The defaults below are those of --preset, or of paper if none is "
    "given. Without --preset, a run takes paper on a GPU or TPU and quick on a CPU."
)


@dataclass(frozen=True, kw_only=True)
class _Flags(Config):
    preset: str | None = option(
        None, checks.optional(checks.one_of(PRESETS)), f"Start from: {', '.join(PRESETS)}."
    )
    config: str | None = option(
        None, checks.optional(checks.path), "Start from a run's config.json."
    )
    out: str | None = option(
        None, checks.optional(checks.path), "A new or empty folder. None: a new one under runs/."
    )
    dry_run: bool = option(False, checks.switch, "Print the options and the work, and stop.")

    def __post_init__(self) -> None:
        """Checked after parsing instead: tyro would wrap the message in its own."""


@dataclass(frozen=True, kw_only=True)
class Request:
    config: Config
    preset: str | None
    origin: str  # tells the user where the options came from
    expected_checksum: str | None
    out: Path | None
    dry_run: bool


def parse_run_flags(arguments: Sequence[str], program: str) -> Request:
    _check_names(arguments)
    found = _find_start(arguments)
    preset, config_path = found.preset, found.config
    expected_checksum = None
    if config_path is not None:
        saved, expected_checksum = read_config(Path(config_path).expanduser())
        start, origin = unresolve(saved), f"Options from {config_path}."
    elif preset is not None:
        start, origin = preset_config(preset, found.algorithm), f"Preset {preset}."
    else:
        # Help must not start a backend, which would take a GPU's memory.
        preset, origin = ("paper", "") if _HELP & set(arguments) else _preset_for_hardware()
        start = preset_config(preset, found.algorithm)
    flags = tyro.cli(
        _Flags,
        default=_Flags(**asdict(start)),
        args=arguments,
        prog=program,
        description=_DESCRIPTION,
        registry=_registry(),
    )
    flags.check_each()
    config = Config(**{name: getattr(flags, name) for name in OPTIONS})
    return Request(
        config=config,
        preset=preset,
        origin=origin,
        expected_checksum=expected_checksum if config.dataset == start.dataset else None,
        out=None if flags.out is None else Path(flags.out).expanduser(),
        dry_run=flags.dry_run,
    )


def _preset_for_hardware() -> tuple[str, str]:
    if jax.default_backend() == "cpu":
        return "quick", (
            "Preset quick, because this is a CPU. "
            "--preset=paper runs the paper's protocol, which takes most of a day here."
        )
    return "paper", (
        f"Preset paper, because this is a {jax.default_backend().upper()}. "
        "--preset=quick is a short run that needs no download."
    )


def _find_start(arguments: Sequence[str]) -> _Flags:
    """The flags that decide the others' defaults."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    parser.add_argument("--preset")
    parser.add_argument("--config")
    parser.add_argument("--algorithm", default=Config.algorithm)
    try:
        found = parser.parse_known_args(arguments)[0]
    except argparse.ArgumentError as error:
        raise InputError(f"{error.argument_name} needs a value.") from None
    if found.preset is not None and found.config is not None:
        raise InputError("--preset and --config each set every option. Give only one of them.")
    flags = _Flags(**vars(found))
    flags.check_each()
    return flags


def _check_names(arguments: Sequence[str]) -> None:
    """tyro offers no fix for most misspelt flags."""
    switches = [flag_of(declared.name) for declared in fields(_Flags) if declared.type is bool]
    negations = [f"--no-{switch[2:]}" for switch in switches]
    known = [*(flag_of(declared.name) for declared in fields(_Flags)), *negations, "--help"]
    for argument in arguments:
        name, has_value, _ = argument.replace("_", "-").partition("=")
        if name.startswith("--") and name not in known:
            hint = suggestion(name.lower(), known) or " --help lists them."
            raise InputError(f"{name} is not a flag.{hint}")
        if has_value and name in switches + negations:
            bare = name[2:].removeprefix("no-")
            raise InputError(f"{name} takes no value. Write --{bare} or --no-{bare}.")


def _registry() -> ConstructorRegistry:
    """Lets a bad number through as text, so that the option's own rule explains what is wrong."""
    registry = ConstructorRegistry()

    @registry.primitive_rule
    def _(info: PrimitiveTypeInfo) -> PrimitiveConstructorSpec[Any] | None:
        if info.type in (int, float, int | None, float | None):
            return PrimitiveConstructorSpec(
                nargs=1,
                metavar="N",
                instance_from_str=lambda words: _number(words[0]),
                is_instance=lambda _: True,
                str_from_instance=lambda value: [str(value)],
            )
        if info.type == str | None:  # tyro would read the word None, as in --norm=None, as unset.
            return PrimitiveConstructorSpec(
                nargs=1,
                metavar="STR",
                instance_from_str=lambda words: words[0],
                is_instance=lambda _: True,
                str_from_instance=lambda value: [str(value)],
            )
        return None

    return registry


def _number(word: str) -> int | float | str | None:
    for kind in (int, float):
        with contextlib.suppress(ValueError):
            return kind(word)
    return None if word.lower() == "none" else word
