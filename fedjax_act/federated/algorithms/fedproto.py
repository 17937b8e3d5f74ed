"""FedProto, from "Federated Prototype Learning across Heterogeneous Clients" (Tan et al., 2022)."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from fedjax_act.data.batching import count_batches
from fedjax_act.errors import InputError, check_number
from fedjax_act.federated.layers import head_paths
from fedjax_act.federated.loss import LossOutput, Variables, masked_mean, needed_features
from fedjax_act.federated.rule import Reply, Rule, Tally
from fedjax_act.federated.visit import Visit
from fedjax_act.trees import PyTree, select_leaves

_FAR = 100  # how much further than any other class an impossible one lies
_NOT_THE_HEAD = "FedProto's `layers` must name the model's last linear layer, which must train."
_NO_UPDATE = "It sends prototypes and no model update, so that would change nothing."
_MEAN_OF_HOLDERS = "A prototype is a mean over the clients that hold its class, "


class Prototypes(NamedTuple):
    means: jax.Array  # of the features, [classes, features]
    known: jax.Array  # [classes]; 1 where there is a mean, and else 0


@dataclass(frozen=True)
class FedProto(Rule):
    """FedProto (Tan et al., 2022): clients keep their models, and share each class's mean features.

    Clients add `lam * mean((features - prototype)^2)` to their loss. As in the authors' code, a
    client's prototypes are means over its last epoch's steps, and it predicts the class with the
    nearest shared prototype, among those that it holds. A class that no member of a cohort holds
    keeps its prototype. The negated distances stand in for logits, so a test's loss says little.
    Batches hold their labels under "y".

    Attributes:
        lam: The weight of that term.
        layers: The name of the last layer, whose shape gives that of the prototypes.
    """

    lam: ArrayLike = 1.0
    layers: str | None = None

    unsupported = {  # noqa: RUF012
        "privacy": _MEAN_OF_HOLDERS + "and noise would swamp their number.",
        "aggregator": _MEAN_OF_HOLDERS + "and all others would outvote them.",
        "transform": _NO_UPDATE,
        "attack": _NO_UPDATE,
    }

    def __post_init__(self) -> None:
        check_number("lam", self.lam, "at least 0", lambda value: value >= 0)

    def uploaded_variables(self, variables: Variables) -> PyTree:
        return {}

    def server_memory(self, variables: Variables) -> Prototypes:
        head = head_paths("FedProto", self.layers, variables)
        arrays = jax.tree.leaves(select_leaves(variables["params"], head.__contains__))
        kernels = [array for array in arrays if array.ndim > 1]
        if len(kernels) != 1:
            raise InputError(_NOT_THE_HEAD)
        features, classes = kernels[0].shape[-2:]
        return Prototypes(jnp.zeros((classes, features)), jnp.zeros(classes))

    def client_memory(self, variables: Variables) -> PyTree:
        return {"own": variables, "holds": self.server_memory(variables).known}

    def personalize(self, variables: Variables, client_memory: PyTree) -> Variables:
        return client_memory["own"]

    def before_training(self, visit: Visit) -> tuple[jax.Array, jax.Array]:
        """Returns each class's sum of features, and its number of samples."""
        return jnp.zeros_like(visit.server_memory.means), jnp.zeros_like(visit.server_memory.known)

    def local_loss(self, visit: Visit, params: PyTree, output: LossOutput) -> jax.Array:
        means, known = (each[visit.batch["y"]] for each in visit.server_memory)
        features = needed_features("FedProto", output.features)
        shape = features.shape[-1:]
        if output.logits is not None:
            shape = output.logits.shape[-1], *shape
        if visit.server_memory.means.shape[-len(shape) :] != shape:
            raise InputError(_NOT_THE_HEAD)
        distances = jnp.square(features - means).mean(axis=1)
        return output.loss + self.lam * masked_mean(known * distances, visit.mask)

    def each_step(self, visit: Visit, params: PyTree, output: LossOutput) -> PyTree:
        sums, counts = visit.prepared
        in_last_epoch = visit.step >= visit.steps - count_batches(visit.size, len(visit.mask))
        # Padding goes to a class that does not exist.
        labels = jnp.where(visit.mask & in_last_epoch, visit.batch["y"], len(counts))
        sums = sums.at[labels].add(needed_features("FedProto", output.features), mode="drop")
        return sums, counts.at[labels].add(1, mode="drop")

    def reply(self, visit: Visit, trained: Variables) -> Reply:
        sums, counts = visit.prepared
        own = Prototypes(sums / jnp.maximum(counts, 1)[:, None], jnp.sign(counts))
        memory = {"own": trained, "holds": jnp.maximum(visit.client_memory["holds"], own.known)}
        return Reply(update=optax.tree.zeros_like(trained), extra=own, client_memory=memory)

    def combine(self, tally: Tally) -> tuple[Variables, Prototypes]:
        last, is_held = tally.server_memory, tally.extra.known > 0
        # The tally's means are over the whole cohort, of which this share holds the class.
        means = tally.extra.means / jnp.where(is_held, tally.extra.known, 1)[:, None]
        means = jnp.where(is_held[:, None], means, last.means)
        return tally.update, Prototypes(means, jnp.maximum(last.known, is_held))

    def predict(
        self, logits: jax.Array, features: Any, server_memory: Prototypes, client_memory: PyTree
    ) -> jax.Array:
        gaps = needed_features("FedProto", features)[:, None] - server_memory.means[None]
        distances = jnp.square(gaps).mean(axis=2)
        possible = (server_memory.known * client_memory["holds"] > 0)[None]
        nearness = -jnp.where(possible, distances, distances.max(axis=1, keepdims=True) + _FAR)
        return jnp.where(possible.any(), nearness, logits)
