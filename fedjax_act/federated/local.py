"""The one local-training loop."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from fedjax_act.data.batching import batch_positions, count_batches, mean_over_batches, shuffle
from fedjax_act.data.clients import Clients
from fedjax_act.federated.constraints import Unconstrained
from fedjax_act.federated.gradients import Batch, batch_gradient
from fedjax_act.federated.keywords import Options
from fedjax_act.federated.loss import Loss, LossOutput, Variables, call_loss
from fedjax_act.federated.mapping import Client
from fedjax_act.federated.optimizers import take_step
from fedjax_act.federated.rule import Rule, Visit
from fedjax_act.keys import Purpose, derive
from fedjax_act.loops import largest_side_by_side, repeat
from fedjax_act.nn.kernels.arithmetic import with_compiled_arithmetic
from fedjax_act.nn.kernels.storing import stored
from fedjax_act.trees import PyTree, take_rows

_SHORT = 0.5  # A usual client with less of a batch repays compiling the step a second time.


class Samples(NamedTuple):
    """The data, and which of its rows the cohort's members hold."""

    data: PyTree
    members: Clients


class LocalState(NamedTuple):
    variables: Variables
    optimizer_state: optax.OptState
    constraint_state: optax.OptState
    loss_sum: jax.Array  # the task's loss, over every real sample seen so far


def count_steps(options: Options, size: jax.Array) -> jax.Array:
    """Returns the number of steps that a client of this size takes in a round."""
    if options.local_steps is None:
        return options.epochs * count_batches(size, options.batch_size)
    return jnp.where(size > 0, options.local_steps, 0)


def count_samples(options: Options, size: jax.Array) -> jax.Array:
    """Returns the number of real samples in those steps."""
    per_epoch = jnp.maximum(count_batches(size, options.batch_size), 1)
    epochs, more_steps = jnp.divmod(count_steps(options, size), per_epoch)
    return epochs * size + more_steps * options.batch_size


@dataclass(frozen=True, kw_only=True)
class LocalTraining:
    """How one client trains in one round."""

    loss: Loss
    rule: Rule
    optimizer: optax.GradientTransformation
    constraints: Unconstrained
    options: Options
    samples: Samples
    client: Client
    key: jax.Array
    round: jax.Array
    spoil: Callable[[PyTree], PyTree]  # what an attack does to each of its batches

    def train(self, visit: Visit, optimizer_state: optax.OptState) -> tuple[Visit, LocalState]:
        """Trains the client. The number of steps is its own: one without a real sample never acts.

        Under `vmap`, the others are held still until the largest is done. The visit that comes
        back is the one for the rule's reply.
        """
        visit = replace(visit, _trainer=self, _variables=visit.start)
        visit = replace(visit, prepared=self.rule.before_training(visit))
        train = partial(self._train, visit, optimizer_state)
        members, batch_size = self.samples.members, self.options.batch_size
        capacity, usual = members.capacity, members.evenness.usual_size
        if members.evenness.about_equal(capacity, batch_size) or usual > _SHORT * batch_size:
            state = train(capacity)
        else:  # A few large clients must not pad all the others to a whole batch.
            small = largest_side_by_side(self.client.size) <= usual
            state = jax.lax.cond(small, partial(train, usual), partial(train, capacity))
        after = replace(visit, key=jax.random.fold_in(visit.key, 0), _variables=state.variables)
        return after, state

    def forward(self, visit: Visit, params: PyTree) -> LossOutput:
        variables = {**visit._variables, "params": params}
        return call_loss(self.loss, variables, visit._loss_key, visit.batch, visit.mask)

    def differentiate(self, visit: Visit, params: PyTree) -> tuple[LossOutput, PyTree]:
        # A local loss that asks for a gradient gets the task's, and not its own again.
        plain = replace(self, rule=Rule())

        def objective(params: PyTree, batch: PyTree, mask: jax.Array) -> tuple[PyTree, LossOutput]:
            piece = replace(visit, batch=batch, mask=mask, _trainer=plain)
            output = self.forward(piece, params)
            return self.rule.local_loss(piece, params, output), output

        variables = {**visit._variables, "params": params}
        batch = Batch(visit.batch, visit.mask, self.options.micro_batch_size)
        return batch_gradient(self.constraints.around(objective, variables, batch), params, batch)

    def mean(self, visit: Visit, function: Callable[[Visit], PyTree]) -> PyTree:
        capacity = self.samples.members.capacity
        batch_size = min(self.options.batch_size, capacity)

        def batch_mean(positions: jax.Array, mask: jax.Array) -> PyTree:
            key, loss_key = jax.random.split(jax.random.fold_in(visit.key, 1 + positions[0]))
            batch = self._batch(positions)
            means = function(replace(visit, batch=batch, mask=mask, key=key, _loss_key=loss_key))
            return jax.tree.map(lambda leaf: jnp.asarray(leaf) * 1.0, means)

        most = capacity if self.samples.members.evenness.about_equal(capacity, batch_size) else None
        size = self.client.size
        return mean_over_batches(batch_mean, jnp.arange(capacity), size, batch_size, most)

    def _train(self, visit: Visit, optimizer_state: optax.OptState, capacity: int) -> LocalState:
        options, size = self.options, self.client.size
        batch_size = min(options.batch_size, capacity)
        equal = self.samples.members.evenness.about_equal(capacity, batch_size)
        per_epoch = count_batches(size, batch_size)

        def order_in(epoch: jax.Array) -> jax.Array:
            key = self._key(Purpose.SHUFFLE, epoch)
            return with_compiled_arithmetic(
                lambda: shuffle(key, size, capacity, seldom_full=not equal)
            )

        def run_step(
            order: jax.Array, epoch: jax.Array, step: jax.Array, state: LocalState
        ) -> LocalState:
            positions, mask = batch_positions(step, batch_size, size)
            batch = self._batch(order[positions])
            if options.augment is not None:
                key = self._key(Purpose.AUGMENT, epoch, step)
                batch = stored(with_compiled_arithmetic(partial(options.augment, key, batch)))
            in_step = replace(
                visit,
                batch=batch,
                mask=mask,
                key=self._key(Purpose.RULE_STEP, epoch, step),
                _loss_key=self._key(Purpose.LOSS, epoch, step),
                _variables=state.variables,
            )
            return self._step(in_step, state)

        def run_epoch(epoch: jax.Array, state: LocalState) -> LocalState:
            most_steps = math.ceil(capacity / batch_size) if equal else None
            return repeat(partial(run_step, order_in(epoch), epoch), state, per_epoch, most_steps)

        def run_next_step(number: jax.Array, carried: PyTree) -> PyTree:
            """Goes through the same batches as epochs would."""
            last_order, state = carried
            epoch, step = jnp.divmod(number, jnp.maximum(per_epoch, 1))
            new_epoch = largest_side_by_side(step == 0)
            reorder = partial(order_in, epoch)
            order = jax.lax.platform_dependent(
                cpu=lambda: jax.lax.cond(new_epoch, reorder, lambda: last_order),
                default=reorder,  # A GPU's host would wait at the branch.
            )
            return order, run_step(order, epoch, step, state)

        constraint_state = self.constraints.init(visit.start)
        state = LocalState(visit.start, optimizer_state, constraint_state, jnp.zeros(()))
        if options.local_steps is None:
            return jax.lax.fori_loop(0, options.epochs, run_epoch, state)
        carried = jnp.arange(capacity), state
        _, state = repeat(run_next_step, carried, visit.steps, options.local_steps)
        return state

    def _step(self, visit: Visit, state: LocalState) -> LocalState:
        params = state.variables["params"]
        output, gradient = self.differentiate(visit, params)
        gradient = self.rule.gradient(visit, params, gradient)
        updates, optimizer_state = take_step(
            self.optimizer, gradient, state.optimizer_state, params, output.loss, visit.loss
        )
        variables = {**state.variables, **output.statistics}
        variables["params"] = optax.apply_updates(params, self.rule.step(visit, updates))
        variables, constraint_state = self.constraints.after_step(
            variables, output, state.constraint_state
        )
        loss_sum = state.loss_sum + output.loss * visit.mask.sum()
        return LocalState(variables, optimizer_state, constraint_state, loss_sum)

    def _batch(self, positions: jax.Array) -> PyTree:
        rows = self.samples.members.held[self.client.start + positions]
        return self.spoil(take_rows(self.samples.data, rows))

    def _key(self, purpose: Purpose, *counters: jax.Array) -> jax.Array:
        numbers = self.round, self.client.id, *counters
        return with_compiled_arithmetic(lambda: derive(self.key, purpose, *numbers))
