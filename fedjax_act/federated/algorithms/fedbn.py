"""FedBN (Li et al., 2021), for any normalisation."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import optax

from fedjax_act.errors import InputError
from fedjax_act.federated.federate import federate
from fedjax_act.federated.keywords import ClientOptimizer
from fedjax_act.federated.loss import Loss, Variables
from fedjax_act.federated.rule import Reply, Rule
from fedjax_act.federated.state import Algorithm
from fedjax_act.federated.visit import Visit
from fedjax_act.trees import PyTree, leaf_paths, select_leaves

IsLocal = Callable[[tuple[str, ...]], bool]

_AFFINE = ("bias", "gamma", "beta")
_STATISTICS = ("batch_stats", "multipliers")


def fedbn(
    loss: Loss,
    optimizer: ClientOptimizer,
    *,
    local: IsLocal | None = None,
    upload_personal: bool = False,
    **options: Any,
) -> Algorithm:
    """Makes FedBN. It is `federate(FedBN(local, upload_personal), ...)`.

    It takes all that `fedavg` does. `init` needs the number of `clients`.
    """
    return federate(FedBN(local, upload_personal), loss, optimizer, **options)


@dataclass(frozen=True)
class FedBN(Rule):
    """FedBN (Li et al., 2021): each client keeps its own normalisation layers.

    They never leave it. The server's model keeps their first values, and a client that has not
    trained yet uses the server's.

    Attributes:
        local: Chooses the variables that stay, by paths such as ("params", "norm", "bias"). By
            default they are the layers that have a "scale", batch statistics or multipliers, and
            those that have no parameter but a "bias", "gamma" or "beta".
        upload_personal: Sends those variables too, so that the server's model has their mean.
    """

    local: IsLocal | None = None
    upload_personal: bool = False

    def __post_init__(self) -> None:
        if not (self.local is None or callable(self.local)):
            raise InputError(f"local must be a function of a path, not {self.local!r}.")

    def uploaded_variables(self, variables: Variables) -> PyTree:
        own = set(leaf_paths(self._own(variables)))
        return select_leaves(variables, lambda path: self.upload_personal or path not in own)

    def client_memory(self, variables: Variables) -> PyTree:
        own = self._own(variables)
        if not jax.tree.leaves(own):
            raise InputError(
                "fedbn found nothing for clients to keep. Give the model a normalisation layer, "
                "or choose variables with `local`."
            )
        return {"own": own, "has_trained": jnp.zeros((), bool)}

    def personalize(self, variables: Variables, client_memory: PyTree) -> Variables:
        def choose(shared: jax.Array, own: jax.Array | None) -> jax.Array:
            return shared if own is None else jnp.where(client_memory["has_trained"], own, shared)

        return jax.tree.map(choose, variables, client_memory["own"])

    def reply(self, visit: Visit, trained: Variables) -> Reply:
        memory = {"own": self._own(trained), "has_trained": jnp.ones((), bool)}
        return Reply(update=optax.tree.sub(trained, visit.server), client_memory=memory)

    def for_whole_model(self, variables: Variables) -> Rule:
        return self if self.local else replace(self, local=_in_normalization(variables))

    def _own(self, variables: Variables) -> PyTree:
        """Returns `variables`, with None for those that are shared."""
        return select_leaves(variables, self.local or _in_normalization(variables))


def _in_normalization(variables: Variables) -> IsLocal:
    """Returns FedBN's default `local`. A path's layer is what lies between its two ends."""
    paths = leaf_paths(variables)
    norms = {path[1:-1] for path in paths if path[0] in _STATISTICS or path[-1] == "scale"}
    with_weights = {p[1:-1] for p in paths if p[0] == "params" and p[-1] not in _AFFINE}
    with_layers = {path[1:end] for path in paths for end in range(len(path) - 1)}
    norms |= {path[1:-1] for path in paths} - with_weights - with_layers
    return lambda path: path[1:-1] in norms
