"""Training without a federation: the baseline that every personal method has to beat."""

from dataclasses import dataclass

import optax

from fedjax_act.federated.loss import Variables
from fedjax_act.federated.rule import Reply, Rule
from fedjax_act.federated.visit import Visit
from fedjax_act.trees import PyTree


@dataclass(frozen=True)
class Local(Rule):
    """Each client trains a model of its own, in the rounds for which it is drawn. Nothing is sent.

    All clients begin with the same first weights.
    """

    def uploaded_variables(self, variables: Variables) -> PyTree:
        return {}

    def client_memory(self, variables: Variables) -> Variables:
        return variables

    def personalize(self, variables: Variables, client_memory: Variables) -> Variables:
        return client_memory

    def reply(self, visit: Visit, trained: Variables) -> Reply:
        return Reply(update=optax.tree.zeros_like(trained), client_memory=trained)
