"""Telling apart runs that name the same code or file, but were trained by other versions of it."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from fedjax_act.config.programs import PROGRAMS, program_of, tracer_of, users_parts
from fedjax_act.config.user_code import CODE_OPTIONS, is_reference
from fedjax_act.report.axes import Setting
from fedjax_act.report.records import Record
from fedjax_act.storage.migration import MENDED

# The option that names each file, by the key of its checksum.
_OPTIONS_OF_FILES = {"init": "init", "partition": "partition", "timing_table": "timing"}


def mark_versions(records: Sequence[Record], settings: Sequence[dict[str, Any]]) -> list[str]:
    """Adds its version to each value in `settings` that has several, and returns a caution each."""
    edits = _edited_programs(records, settings)
    of_runs = [_versions(run, edited) for run, edited in zip(records, edits, strict=True)]
    seen = defaultdict(set)
    for setting, versions in zip(settings, of_runs, strict=True):
        for option, version in versions.items():
            seen[option, setting[option]].add(version)
    for setting, versions in zip(settings, of_runs, strict=True):
        for option, version in versions.items():
            if len(seen[option, setting[option]]) > 1:
                setting[option] = f"{setting[option]} ({version})"

    def is_code(option: str, name: str) -> bool:
        return is_reference(name) if option == "timing" else option in CODE_OPTIONS

    return [
        f"The runs of {name} come from {len(versions)} versions of its "
        f"{'code' if is_code(option, name) else 'content'}, which are kept apart."
        for (option, name), versions in seen.items()
        if len(versions) > 1
    ]


def _edited_programs(
    records: Sequence[Record], settings: Sequence[Setting]
) -> list[dict[str, str]]:
    """Returns for each run the checksums of its traced programs that show an edit, by option.

    A traced program also differs with the setting and the libraries. So it shows an edit only
    among its peers, the runs that share those.
    """
    of_runs = [
        list(_programs(run, setting)) for run, setting in zip(records, settings, strict=True)
    ]
    seen = defaultdict(set)
    for programs in of_runs:
        for _, peers, checksums in programs:
            seen[peers].add(checksums)
    return [
        {option: checksums for option, peers, checksums in programs if len(seen[peers]) > 1}
        for programs in of_runs
    ]


def _programs(run: Record, setting: Setting) -> Iterator[tuple[str, Any, str]]:
    """Yields the option that stands for each program, a key of its peers, and its checksums."""
    for program in PROGRAMS.keys() & run.saved.checksums.keys():
        history = run.saved.checksums[program]
        checksums = "+".join(dict.fromkeys(program_of(each)[:6] for each in history))
        if options := users_parts(run.config, program):
            yield options[0], (program, tracer_of(history[-1]), *setting.values()), checksums


def _versions(run: Record, edited: dict[str, str]) -> dict[str, str]:
    versions = {}
    for option in (*CODE_OPTIONS, *_OPTIONS_OF_FILES):
        history = run.saved.checksums.get(option, [])
        checksums = edited.get(option) or "+".join(checksum[:6] for checksum in history)
        if option not in CODE_OPTIONS:
            if history:
                versions[_OPTIONS_OF_FILES[option]] = f"content {checksums}"
        elif is_reference(getattr(run.config, option)):
            versions[option] = f"code {checksums or 'unknown'}"
        else:
            versions[option] = "before it was mended" if MENDED in history else "mended"
    return versions
