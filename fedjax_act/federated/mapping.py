"""The one client mapper: `vmap` over a chunk of clients, a running sum over chunks."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from fedjax_act.data.batching import batch_positions
from fedjax_act.data.clients import Cohort
from fedjax_act.federated.aggregation import WeightedSum, weighted_sum
from fedjax_act.trees import PyTree, take_rows

_LARGEST_DEFAULT_CHUNK = 10


class Upload(NamedTuple):
    """What one client hands back."""

    weight: jax.Array
    summed: PyTree  # added up as chunks finish, so its memory does not grow with the cohort
    stacked: PyTree  # kept for each client


def choose_chunk(requested: int | None, cohort_size: int) -> int:
    """By default one client on a CPU, whose cache more would overflow; else even chunks."""
    if requested is not None:
        return min(requested, cohort_size)
    if jax.default_backend() == "cpu":
        return 1
    return math.ceil(cohort_size / math.ceil(cohort_size / _LARGEST_DEFAULT_CHUNK))


def map_clients(
    work: Callable[[Cohort], Upload], cohort: Cohort, chunk: int | None
) -> tuple[WeightedSum, PyTree]:
    """Call `work` with each row of the cohort. Returns the uploads' sum and their stack."""
    size = len(cohort.ids)
    chunk = choose_chunk(chunk, size)
    cohort = Cohort(**{**vars(cohort), "population_size": jnp.full(size, cohort.population_size)})

    # Jitted so that finding the sum's shapes and running the loop share one trace.
    @jax.jit
    def run_chunk(number: jax.Array) -> tuple[WeightedSum, PyTree]:
        positions, real = batch_positions(number, chunk, size)
        if chunk == 1:  # Under vmap, every step would copy its state to guard finished clients.
            uploads = jax.tree.map(lambda leaf: leaf[None], work(take_rows(cohort, number)))
        else:
            uploads = jax.vmap(work)(take_rows(cohort, positions))
        return weighted_sum(uploads.summed, jnp.where(real, uploads.weight, 0)), uploads.stacked

    def add_chunk(total: WeightedSum, number: jax.Array) -> tuple[WeightedSum, PyTree]:
        summed, stacked = run_chunk(number)
        return optax.tree.add(total, summed), stacked

    numbers = jnp.arange(math.ceil(size / chunk))
    zeros = optax.tree.zeros_like(run_chunk.eval_shape(numbers[0])[0])
    total, stacked = jax.lax.scan(add_chunk, zeros, numbers)
    return total, jax.tree.map(lambda leaf: jax.lax.collapse(leaf, 0, 2)[:size], stacked)
