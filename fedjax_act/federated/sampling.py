"""Drawing a round's cohort from the key alone, as runs without a schedule do."""

import math
from dataclasses import dataclass
from functools import cache
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from fedjax_act.data.clients import Clients, Cohort, cohort_of
from fedjax_act.errors import check_whole
from fedjax_act.keys import Purpose, derive

_OVERFLOW = 1e-16  # the chance that a Poisson sample outgrows its room


@dataclass(frozen=True)
class Sampler:
    """A sampler draws `size` of `population` clients, uniformly and without replacement."""

    population: int
    size: int
    padded: ClassVar[bool] = False  # whether a cohort is filled up with the id -1

    def __post_init__(self) -> None:
        check_whole("the cohort's size", self.size, most=self.population)

    def draw(self, key: jax.Array, round: ArrayLike) -> jax.Array:
        """Returns the ids of a round's cohort, in rising order."""
        return self.draw_with(derive(key, Purpose.COHORT, round))

    def draw_with(self, key: jax.Array) -> jax.Array:
        return jnp.sort(jax.random.choice(key, self.population, (self.size,), replace=False))

    def cohort(self, key: jax.Array, round: ArrayLike, clients: Clients) -> Cohort:
        return cohort_of(clients, self.draw(key, round), padded=self.padded)


class PoissonSampler(Sampler):
    """Draws each client on its own, so that a cohort has `size` clients on average."""

    padded = True

    def draw_with(self, key: jax.Array) -> jax.Array:
        population = self.population
        if self.size == population:
            return jnp.arange(population)
        # Whole numbers, since a float32 has too few values for a chance of one in a million.
        lots = jax.random.bits(key, (population,), jnp.uint32)
        _, candidates = jax.lax.top_k(~lots, poisson_room(population, self.size))
        drawn = lots[candidates] < np.uint32(2**32 * self.size // population)
        ids = jnp.sort(jnp.where(drawn, candidates, population))
        return jnp.where(ids < population, ids, -1)


def sample(key: jax.Array, round: ArrayLike, clients: Clients, size: int) -> Cohort:
    """Draws the cohort of a round, uniformly and without replacement.

    Args:
        key: A random key. The round is folded into it, so one key serves a whole run.
        round: The round's number, such as `state.round`. It may be traced.
        clients: The clients to draw from. Those without samples can be drawn too.
        size: The number of clients to draw. It may not be traced.

    Returns:
        A `Cohort` whose `ids` are in rising order.

    Raises:
        InputError: If `size` is not a whole number from 1 to the number of clients.

    Example:
        >>> clients = fa.Clients.from_indices([[0, 1, 2], [3], [4, 5]])
        >>> fa.sample(jax.random.key(0), 0, clients, 2).ids.shape
        (2,)
    """
    return Sampler(len(clients.sizes), size).cohort(key, round, clients)


def poisson_sample(key: jax.Array, round: ArrayLike, clients: Clients, size: int) -> Cohort:
    """Draws a round's cohort as privacy needs it: each client on its own, `size` on average.

    Arrays have one shape, so the cohort has room for as many as come in all but one round of
    10^16. Its other places have the id -1 and no samples, and cost next to no time.
    `epsilon_spent` accounts for this sampling, with that limit. The arguments are `sample`'s.

    Example:
        >>> clients = fa.Clients.from_indices(np.arange(1000)[:, None])
        >>> fa.poisson_sample(jax.random.key(0), 0, clients, 20).ids.shape
        (66,)
    """
    return PoissonSampler(len(clients.sizes), size).cohort(key, round, clients)


@cache
def poisson_room(population: int, size: int) -> int:
    """Returns the number of places in a Poisson cohort."""
    from scipy.special import bdtrc  # Slow to import.

    counts = np.arange(size, min(population, size + 50 + 10 * math.isqrt(size)) + 1)
    return int(counts[np.argmax(bdtrc(counts, population, size / population) < _OVERFLOW)])
