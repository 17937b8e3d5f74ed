"""How much privacy rounds spend, from Google's `dp-accounting`. It computes on the host."""

import math
from functools import cache, lru_cache
from itertools import count
from typing import Any

from fedjax_act.errors import InputError, check_number, check_whole
from fedjax_act.federated.sampling import poisson_room

_DIGITS = 4  # of a calibrated noise, so that another machine finds the same
_LEAST_NOISE, _MOST_NOISE = 1e-2, 1e6


def epsilon_spent(noise: float, *, rounds: int, delta: float, clients: int, cohort: int) -> float:
    """Returns the epsilon of rounds under `Privacy`, whose cohorts `poisson_sample` draws.

    The guarantee is for adding or removing one client's data. It does not hold for `sample`'s
    cohorts, which have a fixed size, unless they are everyone.

    Args:
        noise: As in `Privacy`.
        rounds: How many there were.
        delta: The chance with which the bound may fail.
        clients: The number of all clients.
        cohort: The number in a round, on average.
    """
    check_number("noise", noise, "above 0", lambda value: value > 0)
    _check(rounds, delta, clients, cohort)
    if cohort == clients:
        return float(_library().get_epsilon_gaussian(noise / math.sqrt(rounds), delta))
    losses = _losses(float(noise), clients, cohort, rounds)
    return float(losses.get_epsilon_for_delta(delta))


def noise_for_budget(
    epsilon: float, *, rounds: int, delta: float, clients: int, cohort: int
) -> float:
    """Returns the least noise, to four digits, for which `epsilon_spent` is at most `epsilon`.

    Args:
        epsilon: The budget for all rounds together.
        rounds: How many there will be.
        delta: The chance with which the bound may fail.
        clients: The number of all clients.
        cohort: The number in a round, on average.
    """
    check_number("epsilon", epsilon, "above 0", lambda value: value > 0)
    _check(rounds, delta, clients, cohort)
    return _calibrated(float(epsilon), rounds=rounds, delta=delta, clients=clients, cohort=cohort)


@cache
def _calibrated(epsilon: float, **setting: Any) -> float:
    from scipy.optimize import brentq  # Slow to import.

    @cache
    def excess(noise: float) -> float:
        return min(epsilon_spent(noise, **setting), 1e9) - epsilon

    low = high = 1.0
    while excess(high) > 0 and high < _MOST_NOISE:
        low, high = high, 2 * high
    while excess(low) <= 0 and low > _LEAST_NOISE:
        low, high = low / 2, low
    if excess(high) > 0 or excess(low) <= 0:
        raise InputError(
            f"no noise from {_LEAST_NOISE:g} to {_MOST_NOISE:g} spends an epsilon of {epsilon:g} "
            f"at delta {setting['delta']:g}."
        )
    root: Any = brentq(excess, low, high, rtol=1e-5)  # type: ignore
    unit = 10.0 ** (math.floor(math.log10(root)) + 1 - _DIGITS)
    rounded_up = (float(f"{n * unit:.{_DIGITS}g}") for n in count(math.ceil(root / unit)))
    return next(noise for noise in rounded_up if excess(noise) <= 0)


def _check(rounds: int, delta: float, clients: int, cohort: int) -> None:
    check_whole("rounds", rounds)
    check_number("delta", delta, "from 1e-10 to below 1", lambda value: 1e-10 <= value < 1)
    check_whole("cohort", cohort, most=check_whole("clients", clients))


@lru_cache(256)
def _losses(noise: float, clients: int, cohort: int, rounds: int) -> Any:
    """Returns the distribution of the privacy loss after `rounds`."""
    if rounds > 1:
        # With the lowest power of two split off, each further round costs about one composition.
        part = min(rounds & -rounds, rounds // 2)
        first, rest = (_losses(noise, clients, cohort, n) for n in (rounds - part, part))
        return first.compose(rest)
    # Rounding is against us, so any grid is safe. This one is fine beside a round's usual loss,
    # and has a bounded number of points where the noise is small.
    usual = cohort / clients / noise
    span = 10 / noise + 1 / noise**2
    distributions = _library().pld.privacy_loss_distribution
    return distributions.from_truncated_subsampled_gaussian_mechanism(
        dataset_size=clients,
        sampling_probability=cohort / clients,
        truncated_batch_size=poisson_room(clients, cohort),
        noise_multiplier=noise,
        value_discretization_interval=max(min(usual, 1) / 10, span / 4e4),
    )


def _library() -> Any:
    import dp_accounting  # Slow to import.

    if not hasattr(dp_accounting, "get_epsilon_gaussian"):  # The extra "bench" needs 0.5.
        raise InputError('privacy needs dp-accounting 0.6: pip install ".[dp]"')
    return dp_accounting
