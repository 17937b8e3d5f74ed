"""Checking every run of a sweep, and finding each one's folder."""

import itertools
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from fedjax_act.config.effects import acting_part, options_without_effect
from fedjax_act.config.options import Config
from fedjax_act.config.presets import known_troubles, with_model_for
from fedjax_act.config.user_code import UserCode
from fedjax_act.data.dataset import Dataset, checksum
from fedjax_act.errors import InputError
from fedjax_act.storage import resume, run_folder
from fedjax_act.storage.lock import is_unused
from fedjax_act.storage.saved_config import SavedConfig, read_config
from fedjax_act.storage.versions import describe_versions, versions
from fedjax_act.sweep.grid import Point, describe
from fedjax_act.training.experiment import Experiment, build_experiment, load_data
from fedjax_act.training.progress import Messages
from fedjax_act.training.run_cost import RunCost, check_memory, count_run_cost
from fedjax_act.training.trackers import trackers_of

_LONGEST_NAME = 120
_OVERRULED = ("clients", "crop_padding", "flip")  # by the data, at times


@dataclass(frozen=True, kw_only=True)
class PlannedRun:
    experiment: Experiment
    preset: str | None
    cost: RunCost
    folder: Path
    ended: bool  # finished, diverged or stopped, so that nothing is missing


def plan_runs(
    points: list[Point],
    out: Path,
    memory: int | None,
    messages: Messages,
    code: UserCode | None = None,
    allow_changed_code: bool = False,
) -> list[PlannedRun]:
    """Reads `out`, and writes nothing."""
    code = code or UserCode()
    loaded: dict[Any, tuple[Dataset, str]] = {}
    distinct: dict[Config, tuple[Point, Experiment, RunCost]] = {}
    idle: dict[str, list[bool]] = defaultdict(list)
    notes: dict[str | None, None] = {}
    for point in points:
        if _source(config := point.config) not in loaded:
            dataset = load_data(config, code, messages.tell)
            messages.say(dataset.describe())
            loaded[_source(config)] = dataset, checksum(dataset)
        dataset = loaded[_source(config)][0]
        trackers_of(config)  # It refuses a missing extra.
        try:
            fitted = with_model_for(dataset, config, point.given)
            experiment = build_experiment(fitted, dataset, code=code)
            check_memory(cost := count_run_cost(experiment), memory)
            notes[experiment.start.note] = None
        except InputError as error:
            message = f"The run {describe(point.place) or 'cannot start: '}{error}"
            raise InputError(message) from error.__cause__
        distinct.setdefault(acting_part(experiment.config), (point, experiment, cost))
        ignored = options_without_effect(experiment.config)
        for name in point.given:
            overruled = getattr(experiment.config, name) != getattr(config, name)
            idle[name].append(name in ignored or (overruled and name in _OVERRULED))
    for note in filter(None, notes):
        messages.say(note)
    _say_idle(idle, len(points) - len(distinct), messages)

    wanted = {each.config: loaded[_source(each.config)][1] for _, each, _ in distinct.values()}
    found, names = _find_folders(wanted, out, messages.say), _Names(out)
    runs, doubts = [], dict(code.doubts)
    for point, experiment, cost in distinct.values():
        config, ignored = experiment.config, options_without_effect(experiment.config)
        place = {axis: value for axis, value in point.place.items() if axis not in ignored}
        folder, saved = found.get(config) or (names.new(place), None)
        ended = saved is not None and has_ended(folder, saved.config, config)
        doubts |= dict.fromkeys([] if ended else known_troubles(config))
        if saved is not None:
            resume.check_unedited(folder, saved.config)
            now = {**experiment.checksums, **experiment.start.checksums}
            doubts |= dict.fromkeys(resume.check_code(folder, saved, now, allow_changed_code))
            if news := describe_versions([saved.versions, versions()]):
                doubts[f"{out} has runs of other versions: {news}."] = None
            if not ended:
                resume.check_options(folder, saved.config, config)
        runs.append(
            PlannedRun(
                experiment=experiment, preset=point.preset, cost=cost, folder=folder, ended=ended
            )
        )
    for doubt in doubts:
        messages.warn(doubt)
    return runs


def has_ended(folder: Path, saved: Config, config: Config) -> bool:
    """A sweep also leaves a run that a callback has stopped, unless it is given more rounds."""
    stopped = resume.status_of(folder) == "stopped" and saved.rounds == config.rounds
    return stopped or resume.has_ended(folder, config)


def _say_idle(idle: dict[str, list[bool]], repeats: int, messages: Messages) -> None:
    if everywhere := [name for name, each in idle.items() if all(each)]:
        messages.say(f"Without effect on any of the runs: {', '.join(everywhere)}.")
    if repeats:
        messages.say(
            f"Left out: {repeats:,} that would repeat a run, for an option without effect."
        )


def _source(config: Config) -> tuple[Any, ...]:
    return config.dataset, config.reading


def _find_folders(
    wanted: dict[Config, str], out: Path, notify: Callable[[str], None]
) -> dict[Config, tuple[Path, SavedConfig]]:
    """By their options and never their names, which change as a grid grows."""

    def identity(config: Config, data_checksum: str | None) -> tuple[Any, ...]:
        return (*resume.fixed_options(config).values(), data_checksum)

    checksums = {_source(replace(config, data_dir=None)): each for config, each in wanted.items()}
    free: dict[tuple[Any, ...], list[tuple[Path, SavedConfig]]] = defaultdict(list)
    for path in sorted(out.glob(f"*/{run_folder.CONFIG}")):
        try:
            saved = read_config(path)
        except InputError as error:
            notify(f"Passing over {error}")
            continue
        if digest := checksums.get(_source(replace(saved.config, data_dir=None))):
            resume.check_data(path.parent, saved, digest)
        free[identity(saved.config, saved.data_checksum)].append((path.parent, saved))

    found = {}
    # The closest matches first, so that no run extends a folder that another has as it is.
    for fits in (
        lambda saved, config: saved == config,
        lambda saved, config: saved.rounds == config.rounds,
        lambda saved, config: saved.rounds < config.rounds,
    ):
        for config in [config for config in wanted if config not in found]:
            candidates = free[identity(config, wanted[config])]
            if fitting := [entry for entry in candidates if fits(entry[1].config, config)]:
                found[config] = max(fitting, key=lambda entry: entry[1].config.rounds)
                candidates.remove(found[config])
    return found


class _Names:
    def __init__(self, out: Path) -> None:
        self._out = out
        self._suffixes: dict[str, Iterator[int]] = defaultdict(lambda: itertools.count(1))

    def new(self, place: dict[str, Any]) -> Path:
        name = ",".join(f"{axis}={_word(value)}" for axis, value in place.items()) or "run"
        name = name[:_LONGEST_NAME].rstrip(".")
        # No word holds a tilde, so a numbered name is never another run's plain one.
        numbers = self._suffixes[name.lower()]
        folders = (self._out / (name if n == 1 else f"{name}~{n}") for n in numbers)
        return next(filter(is_unused, folders))


def _word(value: Any) -> str:
    text = "+".join(map(str, value)) if isinstance(value, tuple) else Path(str(value)).name
    return re.sub(r"[^\w.+-]", "_", text, flags=re.ASCII)
