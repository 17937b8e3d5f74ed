"""The one local-training loop."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from fedjax_act.data.batching import batch_positions, count_batches, mean_over_batches, shuffle
from fedjax_act.data.clients import Clients
from fedjax_act.errors import InputError, check_whole
from fedjax_act.federated.constraints import Unconstrained
from fedjax_act.federated.gradients import Batch, batch_gradient
from fedjax_act.federated.keywords import Options
from fedjax_act.federated.layers import covered
from fedjax_act.federated.loss import Loss, LossOutput, Variables, call_loss
from fedjax_act.federated.mapping import Client
from fedjax_act.federated.optimizers import check_optimizer, take_step
from fedjax_act.federated.rule import Rule, overrides
from fedjax_act.federated.visit import Learner, Visit
from fedjax_act.keys import Purpose, derive
from fedjax_act.loops import largest_side_by_side, repeat
from fedjax_act.nn.kernels.arithmetic import with_compiled_arithmetic
from fedjax_act.nn.kernels.storing import stored
from fedjax_act.trees import PyTree, check_like, filled_from, leaf_paths, select_leaves, take_rows

_SHORT = 0.5  # A usual client with less of a batch repays compiling the step a second time.


class Samples(NamedTuple):
    """The data, and which of its rows the cohort's members hold."""

    data: PyTree
    members: Clients


class LocalState(NamedTuple):
    learner: Learner
    loss_sum: jax.Array  # the task's loss, over every real sample seen so far
    loss_weight: jax.Array  # the number of those samples, or what else the loss weighs them by
    prepared: PyTree  # what `Rule.each_step` carries, or None if the rule has none


def count_steps(options: Options, size: jax.Array, most: jax.Array | None = None) -> jax.Array:
    """Returns the steps of a client of this size in a round, if a deadline leaves it the `most`."""
    if options.local_steps is None:
        steps = options.epochs * count_batches(size, options.batch_size)
    else:
        steps = jnp.where(size > 0, options.local_steps, 0)
    return steps if most is None else jnp.minimum(steps, most)


def count_samples(options: Options, size: jax.Array, most: jax.Array | None = None) -> jax.Array:
    """Returns the number of real samples in those steps."""
    per_epoch = jnp.maximum(count_batches(size, options.batch_size), 1)
    epochs, more_steps = jnp.divmod(count_steps(options, size, most), per_epoch)
    return epochs * size + more_steps * options.batch_size


def moving_part(params: PyTree, trainable: str | Sequence[str] | None) -> PyTree:
    """Returns the `params`, with None for each array that the patterns leave out."""
    if trainable is None:
        return params
    chosen = covered(leaf_paths(params), [trainable] if isinstance(trainable, str) else trainable)
    if not chosen:
        raise InputError(
            f"no layer is left to train by the patterns {trainable!r}, in which ! leaves one out."
        )
    return select_leaves(params, chosen.__contains__)


class _Objective(Rule):
    """A function that was given to `visit.fit`, as a rule."""

    def __init__(self, function: Callable[[Visit, PyTree, LossOutput], Any]) -> None:
        self._function = function

    def local_loss(self, visit: Visit, params: PyTree, output: LossOutput) -> jax.Array:
        return self._function(visit, params, output)


@dataclass(frozen=True, kw_only=True)
class LocalTraining:
    """One way in which one client trains: the round's own, or one that `visit.fit` asks for."""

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
    trainable: Sequence[str] | None = None  # patterns of the layers that move; None for all
    reason_not_to_fit: str | None = None
    most_steps: jax.Array | None = None  # those that a deadline leaves, or None for all

    @property
    def steps(self) -> jax.Array:
        return count_steps(self.options, self.client.size, self.most_steps)

    def another(
        self,
        objective: Any,
        epochs: int | None,
        steps: int | None,
        trainable: str | Sequence[str] | None,
        optimizer: optax.GradientTransformation | None,
        order: int,
    ) -> "LocalTraining":
        """Returns the training that these arguments of `visit.fit` describe."""
        if self.reason_not_to_fit:
            raise InputError(self.reason_not_to_fit)
        options = self.options
        if epochs is not None and steps is not None:
            raise InputError("visit.fit takes epochs or steps, and not both.")
        if epochs is not None:
            options = replace(options, epochs=check_whole("epochs", epochs, 0), local_steps=None)
        if steps is not None:
            options = replace(options, epochs=1, local_steps=check_whole("steps", steps, 0))
        if callable(objective) and not isinstance(objective, type):
            objective = _Objective(objective)
            options = replace(options, micro_batch_size=None)  # It may tie the samples together.
        if not isinstance(objective, Rule | None):
            raise InputError(f"fit's objective must be a function or a rule, not {objective!r}.")
        return replace(
            self,
            rule=objective or Rule(),
            options=options,
            optimizer=self.optimizer if optimizer is None else check_optimizer(optimizer),
            trainable=trainable,
            most_steps=self._most_steps_under(options),
            key=derive(self.key, Purpose.FIT, order) if order else self.key,
        )

    def fit(self, visit: Visit, start: Variables) -> Variables:
        if not (isinstance(start, dict) and "params" in start):
            raise InputError('visit.fit starts from all variables: a dict with "params" in it.')
        visit = replace(visit, steps=self.steps)
        return self.train(visit, self.learner(start)).learner.variables

    def learner(self, variables: Variables) -> Learner:
        optimizer_state = self.optimizer.init(moving_part(variables["params"], self.trainable))
        return Learner(variables, optimizer_state, self.constraints.init(variables))

    def train(self, visit: Visit, learner: Learner) -> LocalState:
        """Trains the client. The number of steps is its own: one without a real sample never acts.

        Under `vmap`, the others are held still until the largest is done.
        """
        carried = visit.prepared if overrides(self.rule, "each_step") else None
        state = LocalState(learner, jnp.zeros(()), jnp.zeros(()), carried)
        train = partial(self._train, replace(visit, _trainer=self), state)
        members, batch_size = self.samples.members, self.options.batch_size
        capacity, usual = members.capacity, members.evenness.usual_size
        if members.evenness.about_equal(capacity, batch_size) or usual > _SHORT * batch_size:
            return train(capacity)
        # A few large clients must not pad all the others to a whole batch.
        small = largest_side_by_side(self.client.size) <= usual
        return jax.lax.cond(small, partial(train, usual), partial(train, capacity))

    def forward(self, visit: Visit, params: PyTree) -> LossOutput:
        variables = {**visit._variables, "params": params}
        return call_loss(self.loss, variables, visit._loss_key, visit.batch, visit.mask)

    def gradient(self, visit: Visit, params: PyTree) -> tuple[LossOutput, PyTree]:
        """Returns the loss's output and the gradient, which is 0 for layers that do not move."""
        # A local loss that asks for a gradient gets the task's, and not its own again.
        plain = replace(self, rule=Rule())

        def objective(moving: PyTree, batch: PyTree, mask: jax.Array) -> tuple[PyTree, LossOutput]:
            piece = replace(visit, batch=batch, mask=mask, _trainer=plain)
            whole = filled_from(params, moving)
            output = self.forward(piece, whole)
            return self.rule.local_loss(piece, whole, output), output

        moving = moving_part(params, self.trainable)
        variables = {**visit._variables, "params": moving}
        batch = Batch(visit.batch, visit.mask, self.options.micro_batch_size)
        constrained = self.constraints.around(objective, variables, batch)
        output, gradient = batch_gradient(constrained, moving, batch)
        return output, self._with_zeros(gradient, params)

    def differentiate(self, visit: Visit, learner: Learner, at: PyTree) -> tuple[PyTree, Learner]:
        plain = replace(self, rule=Rule())
        output, gradient = plain.gradient(replace(visit, _variables=learner.variables), at)
        return gradient, self._after_pass(learner, output)

    def descend(self, visit: Visit, learner: Learner, gradient: PyTree) -> Learner:
        visit = replace(visit, _variables=learner.variables)
        return replace(self, rule=Rule())._move(
            visit, learner, gradient, visit.loss(learner.params)
        )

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

    def _most_steps_under(self, options: Options) -> jax.Array | None:
        """Returns the steps of another training, of which a deadline leaves the same share."""
        if self.most_steps is None:
            return None
        ours, theirs = (count_steps(each, self.client.size) for each in (self.options, options))
        share = self.steps / jnp.maximum(ours, 1)
        return jnp.where(ours == theirs, self.steps, jnp.round(share * theirs).astype(ours.dtype))

    def _train(self, visit: Visit, state: LocalState, capacity: int) -> LocalState:
        options, size = self.options, self.client.size
        batch_size = min(options.batch_size, capacity)
        equal = self.samples.members.evenness.about_equal(capacity, batch_size)
        per_epoch = count_batches(size, batch_size)

        def order_in(epoch: jax.Array) -> jax.Array:
            key = self._key(Purpose.SHUFFLE, epoch)
            return with_compiled_arithmetic(
                lambda: shuffle(key, size, capacity, seldom_full=not equal)
            )

        def on_batch(order: jax.Array, epoch: jax.Array, step: jax.Array, visit: Visit) -> Visit:
            positions, mask = batch_positions(step, batch_size, size)
            batch = self._batch(order[positions])
            if options.augment is not None:
                key = self._key(Purpose.AUGMENT, epoch, step)
                batch = stored(with_compiled_arithmetic(partial(options.augment, key, batch)))

            def on_next_batch(visit: Visit) -> Visit:
                return on_batch(order, epoch, (step + 1) % jnp.maximum(per_epoch, 1), visit)

            return replace(
                visit,
                batch=batch,
                mask=mask,
                key=self._key(Purpose.RULE_STEP, epoch, step),
                _loss_key=self._key(Purpose.LOSS, epoch, step),
                _on_next_batch=on_next_batch,
            )

        def run_step(
            order: jax.Array, epoch: jax.Array, step: jax.Array, state: LocalState
        ) -> LocalState:
            now = replace(visit, step=epoch * per_epoch + step, _variables=state.learner.variables)
            return self._step(on_batch(order, epoch, step, now), state)

        def run_epoch(epoch: jax.Array, state: LocalState) -> LocalState:
            most_steps = math.ceil(capacity / batch_size) if equal else None
            steps = per_epoch
            if self.most_steps is not None:
                steps = jnp.minimum(per_epoch, visit.steps - epoch * per_epoch)
            return repeat(partial(run_step, order_in(epoch), epoch), state, steps, most_steps)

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

        if options.local_steps is None:
            return jax.lax.fori_loop(0, options.epochs, run_epoch, state)
        carried = jnp.arange(capacity), state
        _, state = repeat(run_next_step, carried, visit.steps, options.local_steps)
        return state

    def _step(self, visit: Visit, state: LocalState) -> LocalState:
        learner, params, carried = state.learner, state.learner.params, None
        carries = overrides(self.rule, "each_step")
        if carries:
            visit = replace(visit, prepared=state.prepared)
        output, gradient = self.gradient(visit, params)
        if carries:
            is_cut = Batch(visit.batch, visit.mask, self.options.micro_batch_size).is_cut
            # The compiler drops a second pass that the rule does not read.
            whole_output = visit.forward(params) if is_cut else output
            carried = self.rule.each_step(visit, params, whole_output)
            check_like("each_step's result, like before_training's,", carried, state.prepared)
            visit = replace(visit, prepared=carried)
        learner = self._move(
            visit, learner, self.rule.gradient(visit, params, gradient), output.loss
        )
        weight = visit.mask.sum() if output.weight is None else output.weight
        sums = state.loss_sum + output.loss * weight, state.loss_weight + weight
        return LocalState(self._after_pass(learner, output), *sums, carried)

    def _move(self, visit: Visit, learner: Learner, gradient: PyTree, loss: jax.Array) -> Learner:
        """Takes the optimiser's step. It sees only the layers that move, so no others decay."""
        params = learner.params
        moving, gradient = (moving_part(tree, self.trainable) for tree in (params, gradient))

        def loss_at(moving: PyTree) -> jax.Array:
            return visit.loss(filled_from(params, moving))

        step, optimizer_state = take_step(
            self.optimizer, gradient, learner.optimizer_state, moving, loss, loss_at
        )
        step = moving_part(self.rule.step(visit, self._with_zeros(step, params)), self.trainable)
        moved = learner.with_params(filled_from(params, optax.apply_updates(moving, step)))
        return moved._replace(optimizer_state=optimizer_state)

    def _after_pass(self, learner: Learner, output: LossOutput) -> Learner:
        """Takes on the statistics that a pass has left, and moves the multipliers."""
        variables = {**learner.variables, **output.statistics, "params": learner.params}
        variables, state = self.constraints.after_step(variables, output, learner.constraint_state)
        return Learner(variables, learner.optimizer_state, state)

    def _with_zeros(self, moving: PyTree, params: PyTree) -> PyTree:
        if self.trainable is None:
            return moving
        return filled_from(optax.tree.zeros_like(params), moving)

    def _batch(self, positions: jax.Array) -> PyTree:
        rows = self.samples.members.held[self.client.start + positions]
        return self.spoil(take_rows(self.samples.data, rows))

    def _key(self, purpose: Purpose, *counters: jax.Array) -> jax.Array:
        numbers = self.round, self.client.id, *counters
        return with_compiled_arithmetic(lambda: derive(self.key, purpose, *numbers))
