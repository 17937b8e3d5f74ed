"""What may change when a run is continued."""

import json
from pathlib import Path
from typing import Any

from fedjax_act.config.effects import acting_part, options_without_effect
from fedjax_act.config.options import NEUTRAL_OPTIONS, OPTIONS, Config, flag_of
from fedjax_act.config.programs import PROGRAMS, program_of, tracer_of, users_parts
from fedjax_act.config.user_code import CODE_OPTIONS, UNNAMED, is_reference, is_same_code
from fedjax_act.data.sources.registry import NAMED_DATASETS, SOURCE_OPTIONS
from fedjax_act.errors import InputError
from fedjax_act.storage import checkpoints, migration, run_folder
from fedjax_act.storage.saved_config import SavedConfig, read_config

_FREE = ("rounds", "dp_epsilon", *SOURCE_OPTIONS, *NEUTRAL_OPTIONS)


def fixed_options(config: Config) -> dict[str, Any]:
    """Those that decide a round's numbers. A file of data is known by its checksum, so may move."""
    config = acting_part(config)
    fixed = {name: getattr(config, name) for name in OPTIONS if name not in _FREE}
    fixed["public_data"] = config.is_private and not config.reads_privately
    if config.schedule_spans_run:
        fixed["rounds"] = config.rounds
    return fixed if config.dataset in NAMED_DATASETS else fixed | {"dataset": "a file"}


def check_unedited(folder: Path, saved: Config) -> None:
    """Refuses a `config.json` that no longer says how the run's rounds were trained."""
    contents, unchecked = checkpoints.newest_contents(folder), options_without_effect(saved)
    if "format" not in contents:
        unchecked.update(migration.REWRITTEN_OPTIONS)
    trained = {n: v for n, v in (contents.get("options") or {}).items() if n not in unchecked}
    now = json.loads(json.dumps(fixed_options(saved)))
    if edited := _changed(trained, now):
        changes = "; ".join(f"{name} was {trained[name]}, and is {now[name]}" for name in edited)
        raise InputError(
            f"{folder / run_folder.CONFIG} has been edited since its rounds were trained: "
            f"{changes}. Put that back. To train with the new values, give the file as --config."
        )


def saved_run(folder: Path) -> SavedConfig:
    if not (folder / run_folder.CONFIG).is_file():
        if any(folder.glob(f"*/{run_folder.CONFIG}")):
            raise InputError(
                f"--resume found no run in {folder} itself, but some inside it. Name one of "
                "those, or continue a sweep by repeating its command."
            )
        raise InputError(
            f"--resume found no run in {folder}. Check --out, or leave --resume out to start one."
        )
    saved = read_config(folder)
    check_unedited(folder, saved.config)
    return saved


def check_options(folder: Path, saved: Config, config: Config) -> None:
    if saved.schedule_spans_run and config.rounds != saved.rounds:
        raise InputError(
            f"The {saved.lr_schedule} schedule of {folder} spans {saved.rounds} rounds, so "
            f"--rounds={config.rounds} would change the rates that it has had. Start a new run."
        )
    if changed := _changed(fixed_options(saved), fixed_options(config)):
        changes = "; ".join(
            f"{flag_of(name)} was {getattr(saved, name)}, not {getattr(config, name)}"
            for name in changed
        )
        raise InputError(
            f"Cannot resume {folder} with other options: {changes}. "
            "Give only --resume and --out, or start a new run."
        )
    recorded = len(run_folder.read_metrics(folder))
    if recorded <= config.rounds == saved.rounds:
        return
    if config.rounds <= recorded:
        raise InputError(
            f"{folder} already has {recorded} rounds, so --rounds={config.rounds} cannot "
            "continue it. Give more, or leave --rounds out."
        )
    if status_of(folder) == "finished" and checkpoints.newest(folder) is None:
        raise InputError(
            f"{folder} has no checkpoint to extend. Repeat it with --config and a new --out."
        )


def check_data(folder: Path, saved: SavedConfig, data_checksum: str) -> None:
    if saved.data_checksum != data_checksum:
        raise InputError(
            f"The run in {folder} had other data than {saved.config.dataset} holds now. "
            "Put that data back, or name a new --out."
        )


def check_code(folder: Path, saved: SavedConfig, now: dict[str, str], insist: bool) -> list[str]:
    """Refuses code that has been edited, unless the user insists. Gives what to warn of."""
    edits = [describe_own(saved.config, part) for part in changed_parts(saved, now)]
    if edits and not insist:
        raise InputError(
            f"{edits[0][0].upper()}{edits[0][1:]} has changed since the run in {folder} was "
            "trained. Put it back, name a new --out, or add --allow-changed-code."
        )
    news = [f"{name} has changed since it trained." for name in dict.fromkeys(edits)]
    return news + doubts_about(saved, now)


def changed_parts(saved: SavedConfig, now: dict[str, str]) -> list[str]:
    """Returns the keys of the checksums that surely differ from those of a run's last rounds."""
    last = {part: history[-1] for part, history in saved.checksums.items()}
    traced = [program for program in PROGRAMS if program in now and program in last]
    # Other versions of the libraries, or of Python, may write the same code down in another way.
    comparable = any(tracer_of(now[each]) == tracer_of(last[each]) for each in traced)
    return [
        part
        for part, checksum in now.items()
        if last.get(part, checksum) != checksum
        and (comparable or part not in (*CODE_OPTIONS, *PROGRAMS))
    ]


def doubts_about(saved: SavedConfig, now: dict[str, str]) -> list[str]:
    """Returns the reasons for which today's code may not be what trained a run."""
    doubts = [
        f"{flag_of(option)}={getattr(saved.config, option)} has been mended since the run began."
        for option, history in saved.checksums.items()
        if history == [migration.MENDED]
    ]
    for program in PROGRAMS.keys() & now.keys():
        last = saved.checksums.get(program, [""])[-1]
        if program_of(last) != program_of(now[program]) and tracer_of(last) != tracer_of(
            now[program]
        ):
            name = describe_own(saved.config, program)
            doubts.append(
                f"{name} was recorded under other versions, so an edit cannot be ruled out."
            )
    return sorted(doubts)


def describe_own(config: Config, part: str) -> str:
    """What a checksum of `config.json` is of."""
    options = users_parts(config, part) if part in PROGRAMS else [part]
    names = " or ".join(getattr(config, option) for option in options)
    return f"the {'code' if part in (*CODE_OPTIONS, *PROGRAMS) else 'content'} of {names}"


def _changed(before: dict[str, Any], after: dict[str, Any]) -> list[str]:
    def same(name: str) -> bool:
        if name not in CODE_OPTIONS or not is_reference(before[name]):
            return before[name] == after[name]
        # An object's name holds its checksum, which is for `check_code` to judge.
        objects = before[name].startswith(UNNAMED) and after[name].startswith(UNNAMED)
        stems = {each[name].rpartition("_")[0] for each in (before, after)}
        return is_same_code(before[name], after[name]) or (objects and len(stems) == 1)

    return [name for name in before if name in after and not same(name)]


def status_of(folder: Path) -> str | None:
    return (run_folder.read_summary(folder) or {}).get("status")


def has_ended(folder: Path, config: Config) -> bool:
    """Whether there is nothing left to train. What was not finite would only be so again."""
    summary = run_folder.read_summary(folder) or {}
    if summary.get("status") == "finished" or summary.get("blew_up"):  # That may yet recover.
        return summary.get("rounds") == config.rounds
    return summary.get("status") == "diverged"
