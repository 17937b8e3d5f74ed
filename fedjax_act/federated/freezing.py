"""Keeping what does not train out of the round: frozen parameters, and constants."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import jax
import jax.numpy as jnp
from flax.traverse_util import flatten_dict, unflatten_dict

from fedjax_act.errors import InputError
from fedjax_act.federated.constants import stand_in
from fedjax_act.federated.layers import covered
from fedjax_act.federated.loss import Loss, LossOutput, Variables, call_loss
from fedjax_act.trees import PyTree


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Fixed:
    """The part of a model that no client trains. The loss gets it, and nothing else does.

    Attributes:
        frozen: The parameters that `freeze` names, nested as in "params". The round lacks them.
        constants: The round's variables, with None for each one that training changes. The round
            has stand-ins for the others, since a state's shapes are set before any batch is seen.
    """

    frozen: PyTree = field(default_factory=dict)
    constants: PyTree = None

    def inside(self, variables: Variables) -> Variables:
        """Returns the round's variables, given the whole model."""
        if self.frozen:
            params, frozen = flatten_dict(variables["params"]), flatten_dict(self.frozen)
            trained = {path: leaf for path, leaf in params.items() if path not in frozen}
            variables = {**variables, "params": unflatten_dict(trained)}
        return self._at_constants(variables, lambda _, constant: stand_in(constant))

    def outside(self, variables: Variables) -> Variables:
        """Returns the whole model, given the round's variables. A rule may have set a constant."""

        def restored(leaf: jax.Array, constant: jax.Array) -> jax.Array:
            return jnp.where(leaf == stand_in(constant), constant, leaf.astype(constant.dtype))

        return self._with_frozen(self._at_constants(variables, restored))

    def around(self, loss: Loss) -> Loss:
        """Returns the loss as a function of the round's variables."""

        def whole_loss(
            variables: Variables, key: jax.Array, batch: PyTree, mask: jax.Array
        ) -> LossOutput:
            whole = self._with_frozen(self._at_constants(variables, lambda _, constant: constant))
            output = call_loss(loss, whole, key, batch, mask)
            after = self._at_constants(variables | output.statistics, lambda _, c: stand_in(c))
            return replace(output, statistics={name: after[name] for name in output.statistics})

        return whole_loss

    def zeroed(self, update: Variables) -> Variables:
        """Returns an update that leaves the constants as they are."""
        return self._at_constants(update, lambda _, constant: jnp.zeros_like(stand_in(constant)))

    def sent(self, variables: Variables) -> Variables:
        """Returns those of the round's variables that travel, with None for the constants."""
        return self._at_constants(variables, lambda *_: None)

    def _at_constants(self, variables: Variables, change: Callable[..., PyTree]) -> Variables:
        """Puts `change(leaf, constant)` in the place of each constant. An upload may lack some."""
        if self.constants is None:
            return variables

        def changed(leaf: jax.Array | None, constant: jax.Array | None) -> PyTree:
            return leaf if leaf is None or constant is None else change(leaf, constant)

        return jax.tree.map(changed, variables, self.constants, is_leaf=lambda leaf: leaf is None)

    def _with_frozen(self, variables: Variables) -> Variables:
        if not self.frozen:
            return variables
        params = flatten_dict(variables["params"]) | flatten_dict(self.frozen)
        return {**variables, "params": unflatten_dict(params)}


def frozen_by(variables: Variables, patterns: Sequence[str]) -> Fixed:
    """Finds the frozen parameters. A later pattern overrules an earlier one, and "!" thaws."""
    if not patterns:
        return Fixed()
    params = flatten_dict(variables["params"])
    frozen = covered(params, patterns)
    if len(frozen) == len(params):
        raise InputError("every parameter is frozen, so nothing would train.")
    return Fixed(unflatten_dict({path: leaf for path, leaf in params.items() if path in frozen}))
