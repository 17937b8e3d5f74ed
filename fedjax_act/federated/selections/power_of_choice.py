"""Power-of-Choice, from "Towards Understanding Biased Client Selection in Federated Learning"."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp

from fedjax_act.errors import InputError, check_whole
from fedjax_act.federated.selection import NOBODY, Feedback, Population, Request, Selection


@dataclass(frozen=True)
class PowerOfChoice(Selection):
    """Power-of-Choice (Cho et al., 2022): of some candidates, those with the highest loss train.

    Candidates are drawn by size. This is the paper's rpow-d, which asks them nothing: a client's
    loss is that of its last job, and one that has had none comes first. A client whose only jobs
    were lost gets the mean loss of the others, or else it would be chosen for ever.

    Attributes:
        candidates: Their number, d in the paper. By default it is twice the clients wanted.
    """

    candidates: int | None = None

    def __post_init__(self) -> None:
        if self.candidates is not None:
            check_whole("candidates", self.candidates)

    def init(self, population: Population) -> jax.Array:
        return jnp.full(population.sizes.shape, jnp.inf)

    def draw(self, state: jax.Array, request: Request) -> jax.Array:
        count = self.candidates or 2 * request.count
        if count < request.count:
            raise InputError(
                f"it has {count:,} candidates, and {request.count:,} clients are wanted. Give it "
                "at least as many."
            )
        candidates = request.sample(request.sizes, count)
        losses = jnp.where(candidates == NOBODY, -jnp.inf, state[candidates])
        return candidates[jax.lax.top_k(losses, request.count)[1]]

    def update(self, state: jax.Array, feedback: Feedback) -> jax.Array:
        losses = feedback.write(
            state, jnp.where(feedback.replied, feedback.losses, state[feedback.clients])
        )
        is_known = jnp.isfinite(losses)
        usual = losses.sum(where=is_known) / jnp.maximum(is_known.sum(), 1)
        own = losses[feedback.clients]
        return feedback.write(losses, jnp.where(jnp.isfinite(own), own, usual))
