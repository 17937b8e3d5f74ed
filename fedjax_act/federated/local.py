"""The one local-training loop."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from fedjax_act.data.batching import batch_positions, count_batches, shuffle
from fedjax_act.data.clients import Cohort
from fedjax_act.federated.constraints import ascend
from fedjax_act.federated.gradient import batch_gradient
from fedjax_act.federated.loss import Loss, LossOutput, Variables, call_loss
from fedjax_act.federated.options import Options
from fedjax_act.keys import Purpose, derive
from fedjax_act.trees import PyTree, take_rows


class LocalState(NamedTuple):
    variables: Variables
    optimizer_state: optax.OptState
    ascent_state: optax.OptState
    loss_sum: jax.Array  # the task's loss, over every real sample seen so far


@dataclass(frozen=True, kw_only=True)
class LocalTraining:
    """How every client trains in one round."""

    loss: Loss
    penalty: Callable[[PyTree, PyTree], jax.Array] | None  # of its params and the server's
    optimizer: optax.GradientTransformation
    options: Options
    start: Variables
    key: jax.Array
    round: jax.Array

    def train(self, optimizer_state: optax.OptState, data: PyTree, client: Cohort) -> LocalState:
        """Train one row of a cohort.

        The number of steps is the client's own. Under `vmap`, JAX runs the loop until the largest
        client is done and holds the others still, so a step without a real sample never acts.
        """
        batch_size, augment = (
            min(self.options.batch_size, len(client.indices)),
            self.options.augment,
        )

        def run_epoch(epoch: jax.Array, state: LocalState) -> LocalState:
            def key_for(purpose: Purpose, *step: jax.Array) -> jax.Array:
                return derive(self.key, purpose, self.round, client.ids, epoch, *step)

            order = shuffle(key_for(Purpose.SHUFFLE), client.indices, client.sizes)

            def run_step(step: jax.Array, state: LocalState) -> LocalState:
                positions, mask = batch_positions(step, batch_size, client.sizes)
                batch = take_rows(data, order[positions])
                if augment is not None:
                    batch = augment(key_for(Purpose.AUGMENT, step), batch)
                return self._step(state, key_for(Purpose.LOSS, step), batch, mask)

            return jax.lax.fori_loop(0, count_batches(client.sizes, batch_size), run_step, state)

        ascent_state = self.options.constraints.optimizer.init(self.start.get("multipliers", {}))
        state = LocalState(self.start, optimizer_state, ascent_state, jnp.zeros(()))
        return jax.lax.fori_loop(0, self.options.epochs, run_epoch, state)

    def _step(
        self, state: LocalState, key: jax.Array, batch: PyTree, mask: jax.Array
    ) -> LocalState:
        def forward(variables: Variables, batch: PyTree, mask: jax.Array) -> LossOutput:
            return call_loss(self.loss, variables, key, batch, mask)

        constraints, params = self.options.constraints, state.variables["params"]
        output, gradient = batch_gradient(
            forward, constraints, state.variables, batch, mask, self.options.micro_batch_size
        )
        if self.penalty is not None:
            gradient = optax.tree.add(
                gradient, jax.grad(self.penalty)(params, self.start["params"])
            )
        updates, optimizer_state = self.optimizer.update(gradient, state.optimizer_state, params)
        variables = {**state.variables, **output.statistics}
        variables["params"] = optax.apply_updates(params, updates)
        ascent_state = state.ascent_state
        if "multipliers" in variables:
            variables["multipliers"], ascent_state = ascend(
                constraints, variables["multipliers"], output.residuals, ascent_state
            )
        loss_sum = state.loss_sum + output.loss * mask.sum()
        return LocalState(variables, optimizer_state, ascent_state, loss_sum)
