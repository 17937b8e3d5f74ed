"""Finding the variables that training never changes, such as a table of positions.

They are no part of an upload. So they are not clipped, noised, attacked or counted as traffic.
"""

import operator
from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax

from fedjax_act.federated.loss import Loss, Variables, call_loss
from fedjax_act.federated.optimizers import take_step
from fedjax_act.tracing import trace, zero_outputs
from fedjax_act.trees import PyTree


def unwritten(loss: Loss, variables: Variables, batch: Callable[[], PyTree]) -> PyTree:
    """Marks the variables outside "params" that the loss hands back as it got them, or omits.

    `batch` makes a batch, of which only the shapes matter.
    """
    marks = jax.tree.map(lambda _: False, variables)
    others = {name: variables[name] for name in variables.keys() - {"params", "multipliers"}}
    if not jax.tree.leaves(others):
        return marks

    def after_a_step(others: Variables) -> Variables:
        return others | _call(loss, variables | others, batch()).statistics

    before, _, after = trace(after_a_step, others)
    if len(before) != len(after):  # The round refuses this, with the cause.
        return marks
    kept = map(operator.is_, before, after)
    return marks | jax.tree.structure(others).unflatten(kept)


def without_gradient(loss: Loss, variables: Variables, batch: Callable[[], PyTree]) -> PyTree:
    """Marks the parameters that the loss does not use, or uses behind `stop_gradient`."""

    def objective(params: PyTree) -> jax.Array:
        output = _call(loss, {**variables, "params": params}, batch())
        return sum(map(jnp.sum, jax.tree.leaves(output.residuals)), output.loss)

    return _always_zero(jax.grad(objective), variables["params"])


def never_stepped(optimizer: optax.GradientTransformation, params: PyTree) -> PyTree:
    """Marks the parameters that the optimiser holds still, as `optax.set_to_zero` does."""

    def loss(params: PyTree) -> jax.Array:
        return jnp.asarray(optax.tree.sum(params))

    def step(params: PyTree) -> PyTree:
        return take_step(optimizer, params, optimizer.init(params), params, loss(params), loss)[0]

    return _always_zero(step, params)


def stand_in(constant: jax.Array) -> jax.Array:
    """Returns what a rule sees of a constant: finite numbers, so that its update comes to 0."""
    if constant.dtype == bool:
        return constant.astype(jnp.float32)
    return jnp.where(jnp.isfinite(constant), constant, 0)


def with_stand_ins(variables: Variables) -> Variables:
    """Returns a model as a client's memory holds it. That is settled before constants are known."""
    return jax.tree.map(stand_in, variables) | {"params": variables["params"]}


def without_stand_ins(own: Variables, variables: Variables) -> Variables:
    """Undoes `with_stand_ins` in a client's own model. Only a constant is not finite."""

    def restored(leaf: jax.Array, original: jax.Array) -> jax.Array:
        return jnp.where(jnp.isfinite(original), leaf, original).astype(original.dtype)

    return jax.tree.map(restored, dict(own), variables) | {"params": own["params"]}


def _always_zero(function: Callable[[PyTree], PyTree], params: PyTree) -> PyTree:
    zeros = zero_outputs(trace(function, params))
    return jax.tree.structure(params).unflatten(zeros)


def _call(loss: Loss, variables: Variables, batch: PyTree) -> PyTree:
    mask = jnp.ones(len(jax.tree.leaves(batch)[0]), bool)
    return call_loss(loss, variables, jax.random.key(0), batch, mask)
