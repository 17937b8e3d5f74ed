"""The clock: how long jobs take, which are lost, who gets them, and whether rounds wait for all."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fedjax_act.config import checks
from fedjax_act.config.options import AllOptions, Role, Values, choice, choice_or_own, option
from fedjax_act.config.parts.clients import is_federated
from fedjax_act.config.parts.uploads import NONE
from fedjax_act.config.registry import Entry, Registry
from fedjax_act.config.user_code import UserCode, blamed_on, is_reference
from fedjax_act.data.dataset import Dataset
from fedjax_act.data.sources.reading import TABLE_SUFFIXES
from fedjax_act.errors import InputError
from fedjax_act.federated.algorithms.fedasync import FedAsync
from fedjax_act.federated.algorithms.fedbuff import FedBuff
from fedjax_act.federated.schedule.availability import DAY, Availability
from fedjax_act.federated.schedule.clock import MOST_SECONDS
from fedjax_act.federated.schedule.terms import LATE, Terms, check_private
from fedjax_act.federated.schedule.timing import Speeds, Timing
from fedjax_act.federated.selection import Selection
from fedjax_act.federated.selections.by_size import BySize
from fedjax_act.federated.selections.oort import Oort
from fedjax_act.federated.selections.power_of_choice import PowerOfChoice

UNIFORM = "uniform"
_LOGNORMAL = "lognormal"
USUAL_TIMING = f"{_LOGNORMAL}:0.5"  # for asynchronous rounds, which cannot do without one
_USUAL_BUFFER = 10
_LEAST_TO_OUTVOTE = 3
SELECTIONS = Registry(
    "selection",
    {
        UNIFORM: Entry(Selection),
        "by-size": Entry(BySize),
        "power-of-choice": Entry(PowerOfChoice, candidates="candidates"),
        "oort": Entry(Oort),
    },
)


def _names_table(timing: str) -> bool:
    return timing.lower().endswith(TABLE_SUFFIXES) and not is_reference(timing)


def _check_timing(flag: str, value: Any) -> str:
    """Takes a file that does not exist, since a run's config must open after that has moved."""
    text = str(value).strip()
    if text.lower() == NONE:
        return NONE
    if _names_table(text):
        return checks.path(flag, value)
    word, _, digits = text.partition(":")
    if word.lower().replace("-", "") == _LOGNORMAL:
        try:
            sigma = float(digits)
        except ValueError:
            raise InputError(f"{flag} must be as in {flag}={USUAL_TIMING}, not {text!r}.") from None
        within = checks.number("from 0 to 3", lambda sigma: 0 <= sigma <= 3)
        return f"{_LOGNORMAL}:{within(f'The number in {flag}={USUAL_TIMING}', sigma):g}"
    if is_reference(text):
        return checks.named_or_imported(())(flag, value)
    raise InputError(
        f"{flag} cannot be {text!r}. Give {_LOGNORMAL}:SIGMA, a table such as speeds.csv, or your "
        "own function as module:attribute."
    )


def _can_be_asynchronous(config: AllOptions) -> bool:
    return config.method.asynchronous or is_reference(config.algorithm)


@dataclass(frozen=True, kw_only=True)
class ScheduleOptions:
    HEADING = "Time and selection"

    selection: str = choice_or_own(UNIFORM, SELECTIONS, "Who gets a job", acts=is_federated)
    candidates: int | None = SELECTIONS.option(
        "candidates",
        None,
        checks.whole(),
        "The clients to choose from (left out, twice the cohort)",
    )
    timing: str = option(
        NONE,
        _check_timing,
        "The clients' speeds, which give the run a clock: lognormal:SIGMA, a table, or your own "
        f"function as module:attribute. Left out: {USUAL_TIMING} if asynchronous, else none.",
        acts=is_federated,
    )
    deadline: float | None = option(
        None,
        checks.number(f"from 0.001 to {MOST_SECONDS:,}", lambda time: 1e-3 <= time <= MOST_SECONDS),
        "The simulated seconds for which the server waits for a job.",
        Role.TRACED,
        acts=is_federated,
    )
    late: str = choice(
        LATE[0],
        LATE,
        "Whether a client that would miss the deadline sends nothing, or the steps that it can",
        acts=lambda config: config.deadline is not None,
    )
    failure_rate: float = option(
        0.0,
        checks.number("from 0 to 1", lambda chance: 0 <= chance <= 1),
        "The chance that a job is lost.",
        Role.TRACED,
        acts=is_federated,
    )
    concurrency: int | None = option(
        None,
        checks.whole(),
        "The clients at work, for fedbuff, fedasync or your own rule, which it makes asynchronous. "
        "Left out: the share of --participation.",
        acts=_can_be_asynchronous,
    )
    buffer: int | None = option(
        None,
        checks.whole(),
        "The replies that end a round, for fedbuff or your own rule, which it makes asynchronous. "
        f"Left out: half of the clients at work, up to {_USUAL_BUFFER}.",
        acts=lambda config: _can_be_asynchronous(config) and config.method.buffer is None,
    )

    @property
    def has_clock(self) -> bool:
        return self.timing != NONE

    @property
    def may_lose_jobs(self) -> bool:
        """Whether jobs may be late or fail, or a table may have their clients leave."""
        return bool(self.deadline or self.failure_rate or self.timing_table)

    @property
    def timing_table(self) -> str | None:
        """The path of the table that `timing` names, if it names one."""
        return self.timing if _names_table(self.timing) else None


def is_asynchronous(config: AllOptions) -> bool:
    if is_reference(config.algorithm):
        return config.concurrency is not None or config.buffer is not None
    return config.method.asynchronous


def buffer_size(config: AllOptions) -> int:
    usual = min(_USUAL_BUFFER, max(1, config.clients_at_work // 2))
    return config.method.buffer or config.buffer or usual


def resolve_schedule_options(config: AllOptions) -> AllOptions:
    """Gives asynchronous rounds a timing, and takes the schedule from centralized training."""
    if config.method.centralized:
        return replace(config, selection=UNIFORM, timing=NONE, deadline=None, failure_rate=0)
    if config.is_asynchronous and not config.has_clock:
        return replace(config, timing=USUAL_TIMING)
    return config


def settle_schedule(config: AllOptions, dataset: Dataset, code: UserCode) -> AllOptions:
    """Makes a user's kind of FedBuff or FedAsync asynchronous. Refuses an impossible schedule."""
    if is_reference(config.algorithm):
        found = code.find("algorithm", config.algorithm)
        kind = found if isinstance(found, type) else type(found)
        if issubclass(kind, FedAsync):
            config = replace(config, buffer=config.buffer or 1)
        elif issubclass(kind, FedBuff) and not config.is_asynchronous:
            config = replace(config, concurrency=config.clients_at_work)
        config = resolve_schedule_options(config)
    if config.deadline is not None and not config.has_clock:
        raise InputError(
            f"--deadline needs the clients' speeds. Add --timing={USUAL_TIMING}, or a table."
        )
    if config.is_asynchronous:
        _check_asynchronous(config, code)
    has_windows = False
    if config.timing_table:  # This also refuses a table that does not fit the clients.
        has_windows = "availability" in client_times(config, dataset, code)
    if config.is_private and config.is_scheduled:
        check_private(
            selection=config.selection != UNIFORM,
            deadline=config.deadline is not None,
            availability=has_windows,
            asynchrony=config.is_asynchronous,
        )
        if config.has_secret:
            raise InputError(
                "Privacy's account counts on nobody knowing who takes part, and with --timing or "
                "--failure-rate the clock and the checkpoints would tell. Leave those out, or "
                "only simulate privacy with --public-data."
            )
    return config


def client_times(config: AllOptions, dataset: Dataset, code: UserCode) -> dict[str, Any]:
    """Returns the clients' "speeds" and "availability", as far as `--timing` gives those."""
    if config.timing.startswith(f"{_LOGNORMAL}:"):
        sigma = float(config.timing.partition(":")[2])
        return {"speeds": Speeds.lognormal(config.seed, config.clients, sigma)}
    if config.timing_table is None:
        return {}
    names = tuple(map(str, range(config.clients)))
    if config.has_split_file:
        names = tuple(code.split_file(config.partition).names)
    elif config.has_natural_clients and dataset.client_names:
        names = dataset.client_names[: config.clients]
    return code.remembered(_times_in_table, config.timing_table, names)


@dataclass(frozen=True)
class ScheduleParts:
    """A run's selection and timing, before they have the values that are traced."""

    config: AllOptions
    selection: Entry
    timing_function: Timing | None  # a user's

    def build(self, values: Values) -> Terms:
        return Terms(
            selection=self.selection.build(values),
            timing=values.get("speeds", self.timing_function),
            availability=values.get("availability"),
            deadline=values["deadline"],
            late=self.config.late if self.config.deadline is not None else LATE[0],
            failure_rate=values["failure_rate"] if self.config.failure_rate else None,
        )


def resolve_schedule(config: AllOptions, code: UserCode) -> ScheduleParts:
    function = code.find("timing", config.timing) if is_reference(config.timing) else None
    return ScheduleParts(config, code.entry(SELECTIONS, config.selection, Selection), function)


def _check_asynchronous(config: AllOptions, code: UserCode) -> None:
    for flag, count in (
        ("--concurrency", config.clients_at_work),
        ("--buffer", config.cohort_size),
    ):
        if count > config.seen_clients:
            raise InputError(
                f"{flag} is {count:,}, but only {config.seen_clients:,} clients can train. "
                "Lower it."
            )
    if config.robust != NONE and config.cohort_size < _LEAST_TO_OUTVOTE:
        raise InputError(
            f"--robust={config.robust} needs {_LEAST_TO_OUTVOTE} replies or more to outvote one, "
            f"and a round has {config.cohort_size}. Use --algorithm=fedbuff with a larger --buffer."
        )
    if isinstance(resolve_schedule(config, code).selection.build(vars(config)), Oort):
        raise InputError(
            "Oort divides a whole cohort between known and new clients, and asynchronous rounds "
            "ask for one client at a time. Choose another --selection or --algorithm."
        )


def _times_in_table(path: str, names: tuple[str, ...], code: UserCode) -> dict[str, Any]:
    table = code.timing_table(path)
    with blamed_on("--timing", path):
        places = table.places_of(names)
        times: dict[str, Any] = {"speeds": Speeds.of(*table.speeds[places].T)}
        if any(table.windows):
            windows = [table.windows[place] for place in places]
            periods = np.nan_to_num(table.periods[places], nan=DAY)
            times["availability"] = Availability.of(windows, periods, names=names)
        return times
