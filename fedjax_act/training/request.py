"""What a run is asked for: a preset or a saved config first, then what the user gave."""

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

import jax

from fedjax_act.config import checks
from fedjax_act.config.options import OPTIONS, Config, flag_of, option
from fedjax_act.config.presets import (
    DEFAULT_PRESET,
    INIT_OPTIONS,
    PRESETS,
    amend,
    preset_config,
    repeat,
)
from fedjax_act.errors import InputError, suggestion
from fedjax_act.storage import migration, resume
from fedjax_act.storage.lock import is_unused
from fedjax_act.storage.saved_config import SavedConfig, read_config

CLUSTER = ("coordinator", "processes", "process_id")


@dataclass(frozen=True, kw_only=True)
class ConfigFlags(Config):
    preset: str | None = option(
        None, checks.optional(checks.one_of(PRESETS)), f"Start from: {', '.join(PRESETS)}."
    )
    config: str | None = option(
        None, checks.optional(checks.path), "Start from a run's config.json."
    )

    def __post_init__(self) -> None:
        """These are only declared here. `check_keywords` checks those that were given."""


@dataclass(frozen=True, kw_only=True)
class Flags(ConfigFlags):
    out: str | None = option(
        None, checks.optional(checks.path), "Where to write. Left out: a new folder under runs/."
    )
    dry_run: bool = option(False, checks.switch, "Print the work that it means, and stop.")
    allow_changed_code: bool = option(
        False, checks.switch, "Continue a run although your model or method has been edited."
    )


@dataclass(frozen=True, kw_only=True)
class RunFlags(Flags):
    resume: bool = option(False, checks.switch, "Continue the run in --out.")
    start_or_resume: bool = option(
        False, checks.switch, "Continue the run in --out if there is one, and else start it."
    )
    distributed: bool = option(
        False, checks.switch, "Join the other hosts of this Slurm job, MPI job or TPU pod."
    )
    coordinator: str | None = option(
        None, checks.optional(checks.address), "Or join them by hand: process 0's HOST:PORT."
    )
    processes: int | None = option(
        None, checks.optional(checks.whole()), "With --coordinator: how many join."
    )
    process_id: int | None = option(
        None, checks.optional(checks.whole(0)), "With --coordinator: this one's number, from 0."
    )


@dataclass(frozen=True, kw_only=True)
class Request:
    config: Config
    given: tuple[str, ...]  # the options that the user named
    chosen: tuple[str, ...]  # those, and those that a saved run has fixed
    preset: str | None
    origin: str  # tells the user where the options came from
    repeats: SavedConfig | None  # what --config names
    out: Path | None
    resume: bool
    dry_run: bool
    allow_changed_code: bool


def check_keywords(declared: type, keywords: Mapping[str, Any]) -> dict[str, Any]:
    """Their values in the usual form, by the rules of the flags that `declared` has as fields."""
    known, checked = {each.name: each for each in fields(declared)}, {}
    for name, value in keywords.items():
        if name not in known:
            hint = suggestion(name.lower(), known) or " The command's --help lists them."
            raise InputError(f"{name!r} is not an option.{hint}")
        if value is not None or name in OPTIONS:
            checked[name] = known[name].metadata["check"](flag_of(name), value)
    if "preset" in checked and "config" in checked:
        raise InputError("--preset and --config each set every option. Give only one of them.")
    return checked


def check_run_flags(given: dict[str, Any]) -> None:
    """Starts no backend, which must come after joining other hosts."""
    for name in ("resume", "start_or_resume"):
        if given.get(name) and "out" not in given:
            raise InputError(f"{flag_of(name)} needs --out, the folder of the run to continue.")
    if cluster := [given[name] for name in CLUSTER if given.get(name) is not None]:
        if len(cluster) < len(CLUSTER):
            raise InputError("--coordinator, --processes and --process-id go together.")
        if given["process_id"] >= given["processes"]:
            raise InputError(f"--process-id must be below --processes, {given['processes']}.")


def make_request(given: dict[str, Any]) -> Request:
    out = Path(given["out"]).expanduser() if "out" in given else None
    preset, saved = given.get("preset"), None
    resumes = given.get("resume") or (out and given.get("start_or_resume") and not is_unused(out))
    resumed = resume.saved_run(out) if out and resumes else None
    options = {name: given[name] for name in OPTIONS if name in given}
    named = tuple(options)
    if resumed:  # What the data, the first weights or an earlier default decided stays.
        if resumed.config.init:
            options = {name: getattr(resumed.config, name) for name in INIT_OPTIONS} | options
        options |= migration.kept_on_resuming(resumed.config, options)
    chosen = set(options)
    if "config" in given:
        saved = read_config(Path(given["config"]).expanduser())
        config, chosen = repeat(saved.config, saved.named, **options)
        origin = f"Options from {given['config']}."
    elif resumed and preset is None:
        config, origin = amend(resumed.config, **options), f"Options from {out}."
    else:
        preset, origin = (preset, f"Preset {preset}.") if preset else _default_preset(options)
        config = preset_config(preset, **options)
    if resumed:
        chosen.discard("init")  # Its source may be gone by now.
    if resumed and resumed.config.is_private and config.is_private:
        # Its noise and its clip stay, and so does its budget, unless another is given.
        own = ("dp_noise", "dp_clip", "dp_epsilon")
        config = replace(
            config, **{n: getattr(config, n) or getattr(resumed.config, n) for n in own}
        )
    return Request(
        config=config,
        given=named,
        chosen=tuple(chosen),
        preset=resumed.preset if resumed else preset,
        origin=origin,
        repeats=saved,
        out=out,
        resume=resumed is not None,
        dry_run=given.get("dry_run", False),
        allow_changed_code=given.get("allow_changed_code", False),
    )


def _default_preset(options: Mapping[str, Any]) -> tuple[str, str]:
    """The hardware chooses only for a command that names no data, which is a first try."""
    if jax.default_backend() == "cpu" and not options.keys() & {"dataset", "data_dir"}:
        return "quick", (
            "Preset quick, because this is a CPU and no --dataset is named. "
            f"--preset={DEFAULT_PRESET} runs CIFAR-10 at full size, which takes most of a day here."
        )
    return DEFAULT_PRESET, (
        f"Preset {DEFAULT_PRESET}: the paper's protocol at full size, with --clip-norm=2. "
        "--preset=quick is a short run."
    )
