"""What a schedule tells a round about each member of its cohort, beyond who it is."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from fedjax_act.federated.loss import Variables
from fedjax_act.trees import PyTree, count_bytes, take_rows

_SMALL_ARRAY = 2**17  # bytes


class Model(NamedTuple):
    """All that a client gets from the server, as of one round."""

    variables: Variables
    server_memory: PyTree


class Briefing(NamedTuple):
    """A cohort's orders. Without any, each member takes all its steps from the server's model.

    Attributes:
        steps: The most steps that each member takes, [cohort].
        versions: The number of rounds that were done when each member started, [cohort].
        model_rows: The row of `models` from which each member starts, [cohort].
        models: Those models, stacked or in a list. A list spares copying them into a stack.
    """

    steps: jax.Array | None = None
    versions: jax.Array | None = None
    model_rows: Any = None
    models: Model | list[Model] | None = None

    def own_model(self) -> Model:
        """Returns the model from which one member starts, given that member's briefing."""
        if isinstance(self.models, list):
            return jax.lax.switch(self.model_rows, [lambda each=each: each for each in self.models])
        return take_rows(self.models, self.model_rows)

    def on_variables(self, change: Callable[[Variables], Variables]) -> "Briefing":
        """Returns the briefing with `change` applied to the variables of each model."""

        def changed(model: Model) -> Model:
            return model._replace(variables=change(model.variables))

        if isinstance(self.models, list):
            return self._replace(models=list(map(changed, self.models)))
        return self if self.models is None else self._replace(models=jax.vmap(changed)(self.models))

    def for_chunks_of(self, chunk: int) -> "Briefing":
        """Stacks a list of models where that is faster.

        Members side by side would each read all of a list. And each array that a CPU's workers
        get costs about as much as copying a small one.
        """
        if not isinstance(self.models, list):
            return self
        arrays = jax.tree.leaves(self.models)
        if chunk == 1 and count_bytes(arrays) > _SMALL_ARRAY * len(arrays):
            return self
        return self._replace(models=jax.tree.map(lambda *rows: jnp.stack(rows), *self.models))
