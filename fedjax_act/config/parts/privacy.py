"""Differential privacy: its options, its defaults, and the account of what a run spends."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from fedjax_act.config import checks
from fedjax_act.config.options import AllOptions, Role, Values, option
from fedjax_act.config.user_code import blamed_on
from fedjax_act.errors import InputError
from fedjax_act.federated.accounting import epsilon_spent, noise_for_budget
from fedjax_act.federated.transforms.privacy import Privacy

_LARGEST_USUAL_DELTA = 1e-5
# The deviation that all rounds' noise may add to a weight. It is about a first weight's own, and
# four times as much makes networks blow up.
_BEARABLE_NOISE = 0.05


def _is_private(config: AllOptions) -> bool:
    return config.is_private


@dataclass(frozen=True, kw_only=True)
class PrivacyOptions:
    HEADING = "Privacy"

    dp_epsilon: float | None = option(
        None,
        checks.positive,
        "Train privately, with the noise that spends this budget over all rounds.",
        Role.HOST,
    )
    dp_noise: float | None = option(
        None,
        checks.off_or_positive,
        "Train privately, with noise of this deviation on the sum, as a multiple of the clip.",
        Role.TRACED,
    )
    dp_clip: float | None = option(
        None,
        checks.positive,
        "An upload's largest norm. Left out: what suits --dp-epsilon, 1 with --dp-noise, or none.",
        Role.TRACED,
        follows=lambda config: 1.0 if config.dp_noise and not config.dp_epsilon else None,
    )
    dp_delta: float | None = option(
        None,
        checks.number("from 1e-10 to below 1", lambda value: 1e-10 <= value < 1),
        "The chance that epsilon's bound fails. Left out: 1e-5, or 0.1 / the population if less.",
        Role.HOST,
        acts=_is_private,
    )
    dp_seed: int | None = option(
        None,
        checks.whole(0),
        "Draw the noise and the cohorts from this, so that they repeat. Epsilon is then simulated.",
        acts=_is_private,
    )
    public_data: bool = option(
        False,
        checks.switch,
        "Only simulate privacy, as on a named data set, because your data is no secret.",
        acts=lambda config: config.is_private and not config.source.is_public,
    )
    dp_noise_cohort: int | None = option(
        None, checks.whole(), "Simulate the smaller noise of a cohort this large.", acts=_is_private
    )
    dp_population: int | None = option(
        None,
        checks.whole(),
        "The number of clients from which that cohort would be drawn. Left out: --clients.",
        acts=lambda config: config.is_private and config.dp_noise_cohort,
    )

    @property
    def is_private(self) -> bool:
        return bool(self.dp_noise or self.dp_epsilon)


class Account(NamedTuple):
    """The federation whose privacy is accounted for, as `epsilon_spent` takes it."""

    delta: float
    clients: int
    cohort: int


def account_of(config: AllOptions) -> Account:
    if config.dp_noise_cohort is None:
        return Account(config.dp_delta, config.seen_clients, config.cohort_size)
    return Account(
        config.dp_delta, config.dp_population or config.seen_clients, config.dp_noise_cohort
    )


def settle_privacy(config: AllOptions) -> AllOptions:
    """Returns the config with its delta, its clip, and the noise that its budget allows."""
    config = replace(config, dp_delta=config.dp_delta or usual_delta(config))
    if not config.is_private:
        return config
    account = account_of(config)
    if not config.cohort_size <= account.cohort <= account.clients:
        raise InputError(
            f"--dp-noise-cohort must be from the {config.cohort_size:,} clients that train in a "
            f"round to --dp-population, which is {account.clients:,}."
        )
    if config.dp_noise is None:
        with blamed_on("--dp-epsilon", f"{config.dp_epsilon:g}"):
            noise = noise_for_budget(config.dp_epsilon, rounds=config.rounds, **account._asdict())
        config = replace(config, dp_noise=noise)
    else:
        _check_budget(config)
    return replace(config, dp_clip=config.dp_clip or usual_clip(config))


def build_privacy(config: AllOptions, values: Values) -> Privacy | None:
    if not config.dp_noise:
        return None
    return Privacy(
        clip=values["dp_clip"],
        noise=values["dp_noise"],
        cohort=config.cohort_size,
        clients=config.seen_clients,
        noise_cohort=config.dp_noise_cohort,
    )


def usual_clip(config: AllOptions) -> float:
    """Returns the default of `--dp-clip` under a budget. The noise grows with the clip."""
    drift = config.dp_noise * math.sqrt(config.rounds) / account_of(config).cohort
    return min(1.0, float(f"{_BEARABLE_NOISE / drift:.2g}"))


def usual_delta(config: AllOptions) -> float:
    """Returns the default of `--dp-delta`. At 1 / population, one client's data may leak whole."""
    if not config.is_private:
        return _LARGEST_USUAL_DELTA
    tenth = float(f"{0.1 / account_of(config).clients:.3g}")
    return max(1e-10, min(_LARGEST_USUAL_DELTA, tenth))


def epsilon_after(config: AllOptions, rounds: int) -> float:
    return epsilon_spent(config.dp_noise, rounds=rounds, **account_of(config)._asdict())


def describe_account(config: AllOptions) -> str:
    """Returns the words that say what a run's epsilon holds for."""
    account = account_of(config)
    cohorts = f"Poisson cohorts of {account.cohort:,} from {account.clients:,} clients"
    if config.dp_noise_cohort:
        return f"simulated: the noise of {cohorts}, though {config.cohort_size:,} train"
    if account.cohort == account.clients:
        cohorts = "all clients in each round"
    if config.simulates_privacy:
        return f"simulated, since the noise follows a known seed: {cohorts}"
    if not (config.has_natural_clients or config.has_split_file):
        cohorts += ", as the run dealt them out"
    return f"for the weights and the export alone, and not the rest of the folder: {cohorts}"


def _check_budget(config: AllOptions) -> None:
    spent = epsilon_after(config, config.rounds)
    if spent > (config.dp_epsilon or math.inf) * (1 + 1e-6):
        raise InputError(
            f"With this run's noise of {config.dp_noise:g}, {config.rounds:,} rounds would spend "
            f"an epsilon of {spent:.4g}, and its budget is {config.dp_epsilon:g}. To spend that, "
            f"add --dp-epsilon={math.ceil(100 * min(spent, 1e9)) / 100:g}."
        )
