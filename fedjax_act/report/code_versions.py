"""Telling apart runs that name the same code or file, but were trained by other versions of it."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from fedjax_act.config.programs import PROGRAMS, program_of, tracer_of, users_parts
from fedjax_act.config.user_code import CODE_OPTIONS, is_reference
from fedjax_act.report.axes import Setting
from fedjax_act.report.records import Record
from fedjax_act.storage.migration import MENDED


class Version(NamedTuple):
    option: str
    name: str  # the option's value
    label: str


def code_versions(records: Sequence[Record], settings: Sequence[Setting]) -> list[list[Version]]:
    """Returns the version of each part of each run.

    A traced program also differs with the setting and the libraries. So it shows an edit only
    among runs that share those.
    """
    traced: dict[Any, set[str]] = defaultdict(set)
    for run, setting in zip(records, settings, strict=True):
        for _, peers, history in _programs(run, setting):
            traced[peers].add(history)
    versions = []
    for run, setting in zip(records, settings, strict=True):
        edits = {
            option: history
            for option, peers, history in _programs(run, setting)
            if len(traced[peers]) > 1
        }
        versions.append(list(_versions(run, edits)))
    return versions


def _programs(run: Record, setting: Setting) -> Iterator[tuple[str, Any, str]]:
    """Yields the option that stands for each program, a key of its peers, and its checksums."""
    for program in PROGRAMS.keys() & run.checksums.keys():
        history = run.checksums[program]
        short = "+".join(dict.fromkeys(program_of(each)[:6] for each in history))
        for option in users_parts(run.config, program)[:1]:
            yield option, (program, tracer_of(history[-1]), *setting.values()), short


def _versions(run: Record, edits: dict[str, str]) -> Iterator[Version]:
    for option in (*CODE_OPTIONS, "init", "partition"):
        name, history = getattr(run.config, option), run.checksums.get(option, [])
        short = edits.get(option) or "+".join(checksum[:6] for checksum in history)
        if option not in CODE_OPTIONS:
            if history:
                yield Version(option, name, f"content {short}")
        elif is_reference(name):
            yield Version(option, name, f"code {short or 'unknown'}")
        else:
            yield Version(option, name, "before it was mended" if MENDED in history else "mended")
