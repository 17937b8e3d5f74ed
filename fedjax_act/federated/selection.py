"""Choosing who gets the next jobs: the hooks of a selection, and what passes between them."""

from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from fedjax_act.loops import largest_side_by_side
from fedjax_act.trees import PyTree

NOBODY = -1
_GUESSES = 32  # at one eligible client, before all are looked at
_LARGEST = np.finfo(np.float32).max


@dataclass(frozen=True, kw_only=True)
class Population:
    """What a selection knows of the clients before any has trained. Each array is [clients].

    Attributes:
        sizes: The number of samples that each holds. An unseen client has none.
        samples: The number that each trains on in a job, over all epochs.
        seconds: How long a job takes on each. It is one draw, if the timing is random.
    """

    sizes: jax.Array
    samples: jax.Array
    seconds: jax.Array


@dataclass(frozen=True, kw_only=True)
class Request:
    """The server's call for clients, which `Selection.draw` answers.

    Attributes:
        count: How many it wants, as a plain number. An asynchronous server mostly wants one.
        sizes: Each client's number of samples, [clients].
        key: A random key, which is new for each request.
        round: The number of rounds done.
        clock: The simulated seconds so far.
    """

    count: int
    sizes: jax.Array
    key: jax.Array
    round: jax.Array
    clock: jax.Array
    _seen: jax.Array  # the rising ids of all but the unseen clients
    _can_work: Callable[[jax.Array], jax.Array]  # whether these have samples, and are available
    _busy: jax.Array  # the ids of those that have a job or a reply in the buffer, or NOBODY

    @property
    def eligible(self) -> jax.Array:
        """Whether each client has samples, is available, and is not at work, [clients]."""
        can_work = self._can_work(jnp.arange(len(self.sizes)))
        return can_work.at[self._busy].set(False, mode="drop", wrap_negative_indices=False)

    def are_eligible(self, ids: jax.Array) -> jax.Array:
        """Returns `eligible[ids]`, in a time that does not grow with the number of clients."""
        return self._can_work(ids) & ~jnp.isin(ids, self._busy)

    def top(self, priorities: ArrayLike, count: int | None = None) -> jax.Array:
        """Returns the eligible clients of the highest priority, best first, filled up with -1.

        Args:
            priorities: A number for each client. Of two that tie, the lower id wins.
            count: How many to return. By default as many as the server wants.
        """
        finite = jnp.nan_to_num(jnp.asarray(priorities, jnp.float32), nan=-_LARGEST)
        wanted = min(count or self.count, len(self.sizes))
        best, ids = jax.lax.top_k(jnp.where(self.eligible, finite, -jnp.inf), wanted)
        return jnp.where(best > -jnp.inf, ids, NOBODY)

    def sample(self, weights: ArrayLike, count: int | None = None) -> jax.Array:
        """Draws eligible clients one after another, each with a chance in proportion to `weights`.

        The result is as for `top`.
        """
        return self.top(raffle(self.key, weights), count)


@dataclass(frozen=True, kw_only=True)
class Feedback:
    """What the server has learnt from some jobs that have ended. Each array is [jobs].

    Attributes:
        clients: Whose they were. A place without a job has -1.
        replied: Whether the reply came in time, and was finite.
        losses: The mean training loss of each job, or NaN where there was no such reply.
        seconds: How long each whole job took, or would have taken.
        round: The number of rounds done when the server learns this.
    """

    clients: jax.Array
    replied: jax.Array
    losses: jax.Array
    seconds: jax.Array
    round: jax.Array

    def write(self, table: jax.Array, values: ArrayLike) -> jax.Array:
        """Returns an array of [clients] with these jobs' `values` in their clients' places."""
        return table.at[self.clients].set(values, mode="drop", wrap_negative_indices=False)

    def mean_of_replies(self, values: jax.Array) -> jax.Array:
        """Returns the mean of the jobs' `values` over those that replied, or 0 if none did."""
        return values.sum(where=self.replied) / jnp.maximum(self.replied.sum(), 1)


class Selection:
    """Uniform selection. Another is a subclass that overrides the methods in which it differs.

    The methods are traced by JAX, so they are pure. What a selection remembers is its state, a
    pytree of arrays of fixed shapes, which a run keeps in its checkpoints.

    Example:
        >>> class LongestWaiting(fa.Selection):
        ...     def init(self, population):
        ...         return jnp.zeros_like(population.sizes)  # the round of each one's last job
        ...
        ...     def draw(self, state, request):
        ...         return request.top(-state)
        ...
        ...     def update(self, state, feedback):
        ...         return feedback.write(state, feedback.round)
    """

    def init(self, population: Population) -> PyTree:
        """Returns the first state."""
        return None

    def draw(self, state: PyTree, request: Request) -> jax.Array:
        """Returns the ids of `request.count` distinct eligible clients, or -1 for fewer."""
        # These are the draws of a run without a clock, which include clients without samples.
        order = jax.random.permutation(request.key, request._seen)
        is_drawn = (request.eligible | (request.sizes == 0))[order]
        [places] = jnp.nonzero(is_drawn, size=request.count, fill_value=NOBODY)
        return jnp.where(places == NOBODY, NOBODY, order[places])

    def update(self, state: PyTree, feedback: Feedback) -> PyTree:
        """Returns the next state. It is called after each round, and for each lost async job."""
        return state


def raffle(key: jax.Array, weights: ArrayLike) -> jax.Array:
    """Returns priorities whose highest are a sample by `weights`, without replacement."""
    return jnp.log(weights) + jax.random.gumbel(key, jnp.shape(weights))


def one_eligible(request: Request) -> jax.Array:
    """Draws one client uniformly, as [1]. While many are eligible, their number costs no time."""
    guesses = jax.random.randint(request.key, (_GUESSES,), 0, len(request.sizes))
    are_eligible = request.are_eligible(guesses)

    def among_all() -> jax.Array:
        so_far = request.eligible.cumsum()
        place = jax.random.randint(jax.random.fold_in(request.key, 1), (), 0, so_far[-1])
        return jnp.where(so_far[-1] > 0, jnp.argmax(so_far > place), NOBODY)

    has_missed = ~are_eligible.any()
    fallback = jax.lax.cond(largest_side_by_side(has_missed), among_all, lambda: guesses[0])
    return jnp.where(has_missed, fallback, guesses[jnp.argmax(are_eligible)])[None]
