"""FedPer, from "Federated Learning with Personalization Layers" (Arivazhagan et al., 2019)."""

from dataclasses import dataclass, replace

import optax

from fedjax_act.federated.layers import Path, head_paths, head_patterns
from fedjax_act.federated.loss import Variables
from fedjax_act.federated.rule import Reply, Rule
from fedjax_act.federated.visit import Visit
from fedjax_act.trees import PyTree, filled_from, select_leaves


@dataclass(frozen=True)
class FedPer(Rule):
    """FedPer (Arivazhagan et al., 2019): clients share the base layers, and keep the last ones.

    Each client's personal layers begin as the first weights, and never leave it. The server's model
    keeps those first weights, and so does a client that has not trained yet.

    Attributes:
        layers: The personal layers' names, or patterns such as "conv4*", between commas. By
            default it is "head", or else the last of Flax's "Dense_0", "Dense_1" and so on.
        upload_personal: Sends the personal layers too, so that the server's model has their mean.
    """

    layers: str | tuple[str, ...] | None = None
    upload_personal: bool = False

    def uploaded_variables(self, variables: Variables) -> PyTree:
        own = self._personal_paths(variables)
        return select_leaves(variables, lambda path: self.upload_personal or path[1:] not in own)

    def client_memory(self, variables: Variables) -> PyTree:
        own = self._personal_paths(variables)
        return select_leaves(variables, lambda path: path[1:] in own)

    def personalize(self, variables: Variables, client_memory: PyTree) -> Variables:
        return filled_from(variables, client_memory)

    def reply(self, visit: Visit, trained: Variables) -> Reply:
        update = optax.tree.sub(trained, visit.server)
        return Reply(update=update, client_memory=self.client_memory(trained))

    def for_whole_model(self, variables: Variables) -> Rule:
        return replace(self, layers=tuple(head_patterns(self.layers, variables)))

    def _personal_paths(self, variables: Variables) -> set[Path]:
        return head_paths(type(self).__name__, self.layers, variables)
