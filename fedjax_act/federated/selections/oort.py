"""Oort, from "Efficient Federated Learning via Guided Participant Selection" (Lai et al.)."""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp

from fedjax_act.errors import check_number, check_whole
from fedjax_act.federated.selection import NOBODY, Feedback, Population, Request, Selection, raffle

# These are the defaults of the authors' FedScale.
_FIRST_EXPLORATION, _EXPLORATION_DECAY, _LEAST_EXPLORATION = 0.9, 0.98, 0.3
_CLIPPED_PERCENTILE = 90  # of the utilities
_CUT_OFF = 0.05  # of the score of the best client that a greedy choice would leave out
_KNOWN_POOL, _NEW_POOL = 10, 5  # the candidates for each place
_PACER_STEP = 5  # percentiles
_FLAT, _STEEP = 0.1, 5  # changes in the utility from one pacer's span to the next


class OortState(NamedTuple):
    samples: jax.Array  # the distinct ones that each client trains on in a job
    utilities: jax.Array
    seconds: jax.Array
    last_rounds: jax.Array  # of each client's last job, counted from 1, or 0 if it has had none
    percentile: jax.Array  # of the clients' times, beyond which a client counts as slow
    recent_utility: jax.Array  # the sum over this span of the pacer
    earlier_utility: jax.Array  # that of the span before


@dataclass(frozen=True)
class Oort(Selection):
    """Oort (Lai et al., 2021): prefers clients with many samples, a high loss and a short job.

    It follows the selector in the authors' FedScale, with two differences. A client's utility is
    its samples times its mean training loss, where they take the root mean square over the last
    batch. And it asks for no more clients than it needs, where they start 1.3 times as many.

    Attributes:
        percentile: Clients whose jobs are longer than this percentile count as slow, at first.
        penalty: A slow client's score is multiplied by (that time / its own) to this power.
        pacer_rounds: After each such span in which the utility was flat, the percentile rises by 5.
    """

    percentile: int = 30
    penalty: float = 2.0
    pacer_rounds: int = 20

    def __post_init__(self) -> None:
        check_whole("percentile", self.percentile, most=100)
        check_number("penalty", self.penalty, "at least 0", lambda value: value >= 0)
        check_whole("pacer_rounds", self.pacer_rounds)

    def init(self, population: Population) -> OortState:
        samples = jnp.minimum(population.sizes, population.samples).astype(jnp.float32)
        return OortState(
            samples=samples,
            utilities=samples,
            seconds=population.seconds,
            last_rounds=jnp.zeros_like(population.sizes),
            percentile=jnp.asarray(self.percentile),
            recent_utility=jnp.zeros(()),
            earlier_utility=jnp.zeros(()),
        )

    def draw(self, state: OortState, request: Request) -> jax.Array:
        round, count = request.round + 1, request.count
        is_known = request.eligible & (state.last_rounds > 0)
        is_new = request.eligible & ~is_known
        share = jnp.maximum(_FIRST_EXPLORATION * _EXPLORATION_DECAY**round, _LEAST_EXPLORATION)
        # The small number keeps 10 * 0.3 from being rounded down to 2.
        explored = jnp.minimum((count * share + 1e-4).astype(int), is_new.sum())
        exploited = jnp.minimum(count - explored, is_known.sum())

        slowness = self._slowness(state)
        scores = jnp.abs(_scores(state, request.eligible, round) * slowness)
        ranks = _ranks(scores, is_known)
        runner_up = jnp.where(is_known & (ranks == exploited), scores, 0).max()
        pool = is_known & ((scores >= _CUT_OFF * runner_up) | (ranks <= _KNOWN_POOL * exploited))
        known = _sample(request.key, scores, pool, exploited)

        promise = state.utilities * slowness
        pool = is_new & (_ranks(promise, is_new) < _NEW_POOL * (count - exploited))
        new = _sample(request.key, promise, pool, count - exploited)
        return jnp.nonzero(known | new, size=count, fill_value=NOBODY)[0]

    def update(self, state: OortState, feedback: Feedback) -> OortState:
        utilities = state.samples[feedback.clients] * jnp.abs(feedback.losses)
        utilities = jnp.where(feedback.replied, utilities, feedback.mean_of_replies(utilities))
        was_known = (feedback.clients != NOBODY) & (state.last_rounds[feedback.clients] > 0)
        gained = utilities.sum(where=was_known) / jnp.maximum(was_known.sum(), 1)
        state = state._replace(
            utilities=feedback.write(state.utilities, utilities),
            seconds=feedback.write(state.seconds, feedback.seconds),
            last_rounds=feedback.write(state.last_rounds, feedback.round),
            recent_utility=state.recent_utility + gained,
        )
        return self._paced(state, next_round=feedback.round + 1)

    def _slowness(self, state: OortState) -> jax.Array:
        """Returns the factor by which each client's time lowers its score."""
        preferred = _percentile(state.seconds, state.samples > 0, state.percentile)
        is_slow = state.seconds > preferred
        return jnp.where(is_slow, (preferred / state.seconds) ** self.penalty, 1)

    def _paced(self, state: OortState, next_round: jax.Array) -> OortState:
        """Lets slower clients in where the fast ones have no more to give, and the reverse."""
        recent, earlier, percentile = state.recent_utility, state.earlier_utility, state.percentile
        span_ends = next_round % self.pacer_rounds == 0
        judges = span_ends & (next_round > self.pacer_rounds)
        change = jnp.abs(recent - earlier)
        percentile = jnp.select(
            [judges & (change <= _FLAT * earlier), judges & (change >= _STEEP * earlier)],
            [
                jnp.minimum(percentile + _PACER_STEP, 100),
                jnp.maximum(percentile - _PACER_STEP, _PACER_STEP),
            ],
            percentile,
        )
        return state._replace(
            percentile=percentile,
            recent_utility=jnp.where(span_ends, 0, recent),
            earlier_utility=jnp.where(span_ends, recent, earlier),
        )


def _scores(state: OortState, eligible: jax.Array, round: jax.Array) -> jax.Array:
    """Returns the utilities on a scale from 0 to 1, plus a bonus for a long wait."""
    utilities = state.utilities
    counted = eligible & (utilities > 0)
    lowest = 0.999 * utilities.min(where=counted, initial=utilities.max())
    spread = jnp.maximum(utilities.max(where=counted, initial=0) - lowest, 1e-4)
    clipped = jnp.minimum(utilities, _percentile(utilities, counted, _CLIPPED_PERCENTILE))
    bonus = jnp.sqrt(0.1 * jnp.log(round) / jnp.maximum(state.last_rounds, 1))
    return (clipped - lowest) / spread + bonus


def _percentile(values: jax.Array, among: jax.Array, percentile: jax.Array | int) -> jax.Array:
    count = among.sum()
    place = jnp.minimum(count * percentile // 100, count - 1)
    return jnp.sort(jnp.where(among, values, jnp.inf))[place]


def _ranks(values: jax.Array, among: jax.Array) -> jax.Array:
    """Returns each one's place from the highest, counted from 0. Those not `among` come last."""
    order = jnp.lexsort((-values, ~among))
    return jnp.zeros_like(order).at[order].set(jnp.arange(len(order)))


def _sample(key: jax.Array, weights: jax.Array, pool: jax.Array, count: jax.Array) -> jax.Array:
    """Marks `count` of the pool, drawn by their weights."""
    return pool & (_ranks(raffle(key, weights), pool) < count)
