"""MOON, from "Model-Contrastive Federated Learning" (Li et al., 2021)."""

from dataclasses import dataclass

import jax
import optax
from jax.typing import ArrayLike

from fedjax_act.errors import check_number
from fedjax_act.federated.loss import LossOutput, Variables, masked_mean, needed_features
from fedjax_act.federated.rule import FORWARDS_IN_A_STEP, Reply, Rule
from fedjax_act.federated.visit import Visit
from fedjax_act.trees import PyTree

_LEAST_SQUARED_NORM = 1e-16  # A ReLU's features can all be 0.


@dataclass(frozen=True)
class MOON(Rule):
    """MOON (Li et al., 2021): a sample's features stay nearer the server's than the client's last.

    Clients add `mu * log(1 + exp((c_last - c_server) / temperature))` to their loss. Each c is the
    cosine between the features now and those of the server's model, or of the model at which the
    client ended its last round. That begins as the first weights. All three run in training mode,
    and the model gets no projection head. All clients are tested with the server's model.

    Attributes:
        mu: The weight of that term.
        temperature: Divides the cosines.
    """

    mu: ArrayLike = 1.0
    temperature: ArrayLike = 0.5

    def __post_init__(self) -> None:
        check_number("mu", self.mu, "at least 0", lambda value: value >= 0)
        check_number("temperature", self.temperature, "above 0", lambda value: value > 0)

    def relative_work(self, epochs: ArrayLike) -> ArrayLike:
        return 1 + 2 / FORWARDS_IN_A_STEP  # Two other models run forward.

    def client_memory(self, variables: Variables) -> PyTree:
        return variables["params"]

    def local_loss(self, visit: Visit, params: PyTree, output: LossOutput) -> jax.Array:
        features = needed_features("MOON", output.features)

        def cosine_to(other: PyTree) -> jax.Array:
            others = needed_features("MOON", visit.forward(other).features)
            return optax.cosine_similarity(features, others, epsilon=_LEAST_SQUARED_NORM)

        gap = cosine_to(visit.client_memory) - cosine_to(visit.server["params"])
        contrast = masked_mean(jax.nn.softplus(gap / self.temperature), visit.mask)
        return output.loss + self.mu * contrast

    def reply(self, visit: Visit, trained: Variables) -> Reply:
        return Reply(update=optax.tree.sub(trained, visit.server), client_memory=trained["params"])
