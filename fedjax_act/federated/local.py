"""The one local-training loop."""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from fedjax_act.data.augment import Augment
from fedjax_act.data.batching import batch_positions, count_batches, shuffle
from fedjax_act.data.clients import Cohort
from fedjax_act.errors import check_whole
from fedjax_act.federated.loss import Loss, Variables, loss_and_gradient
from fedjax_act.keys import Purpose, derive
from fedjax_act.trees import PyTree, take_rows


@dataclass(frozen=True, kw_only=True)
class LocalTraining:
    """How every client trains."""

    loss: Loss
    epochs: int
    batch_size: int
    micro_batch_size: int | None
    augment: Augment | None

    def __post_init__(self) -> None:
        check_whole("epochs", self.epochs)
        check_whole("batch_size", self.batch_size)
        if self.micro_batch_size is not None:
            check_whole("micro_batch_size", self.micro_batch_size)


class LocalState(NamedTuple):
    variables: Variables
    optimizer_state: optax.OptState
    loss_sum: jax.Array  # over every real sample seen so far


def train_client(
    training: LocalTraining,
    optimizer: optax.GradientTransformation,
    variables: Variables,
    optimizer_state: optax.OptState,
    key: jax.Array,
    round: jax.Array,
    data: PyTree,
    client: Cohort,
) -> LocalState:
    """Train one row of a cohort.

    The number of steps is the client's own. Under `vmap`, JAX runs the loop until the largest
    client is done and holds the others still, so a step without a real sample never acts.
    """
    batch_size = min(training.batch_size, len(client.indices))

    def run_epoch(epoch: jax.Array, state: LocalState) -> LocalState:
        moment = (round, client.ids, epoch)
        order = shuffle(derive(key, Purpose.SHUFFLE, *moment), client.indices, client.sizes)

        def run_step(step: jax.Array, state: LocalState) -> LocalState:
            positions, mask = batch_positions(step, batch_size, client.sizes)
            batch = take_rows(data, order[positions])
            if training.augment is not None:
                batch = training.augment(derive(key, Purpose.AUGMENT, *moment, step), batch)
            loss_key = derive(key, Purpose.LOSS, *moment, step)
            return _descend(training, optimizer, state, loss_key, batch, mask)

        return jax.lax.fori_loop(0, count_batches(client.sizes, batch_size), run_step, state)

    start = LocalState(variables, optimizer_state, jnp.zeros(()))
    return jax.lax.fori_loop(0, training.epochs, run_epoch, start)


def _descend(
    training: LocalTraining,
    optimizer: optax.GradientTransformation,
    state: LocalState,
    key: jax.Array,
    batch: PyTree,
    mask: jax.Array,
) -> LocalState:
    output, gradient = loss_and_gradient(
        training.loss, state.variables, key, batch, mask, training.micro_batch_size
    )
    params = state.variables["params"]
    updates, optimizer_state = optimizer.update(gradient, state.optimizer_state, params)
    return LocalState(
        {**state.variables, **output.statistics, "params": optax.apply_updates(params, updates)},
        optimizer_state,
        state.loss_sum + output.loss * mask.sum(),
    )
