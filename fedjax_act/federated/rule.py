"""Where algorithms differ: the hooks that the one round calls."""

from dataclasses import dataclass

import jax
import optax

from fedjax_act.federated.loss import Variables
from fedjax_act.trees import PyTree


@dataclass(frozen=True, kw_only=True)
class Visit:
    """What a client knows during one round."""

    start: Variables  # what it trains from
    server: Variables
    server_memory: PyTree
    client_memory: PyTree
    round: jax.Array  # rounds done
    steps: jax.Array  # those that it takes in this round


@jax.tree_util.register_dataclass
@dataclass(frozen=True, kw_only=True)
class Reply:
    """What a client's round comes to."""

    update: Variables  # its weighted mean is added to the server's variables
    extra: PyTree = None  # a second upload, of which the server also gets the weighted mean
    client_memory: PyTree = None


@dataclass(frozen=True, kw_only=True)
class Tally:
    """What the server knows once the cohort has replied."""

    update: Variables  # the weighted mean of the replies'
    extra: PyTree  # the same
    share: jax.Array  # the cohort's part of the whole federation's weight
    server: Variables  # before this round's update
    server_memory: PyTree
    round: jax.Array  # rounds done


class Rule:
    """FedAvg. An algorithm overrides the pure methods in which it differs."""

    def server_memory(self, variables: Variables) -> PyTree:
        """The first value of what the server keeps, and sends to each cohort."""
        return None

    def client_memory(self, variables: Variables) -> PyTree:
        """The first value of what each client keeps between its rounds."""
        return None

    def personalize(self, variables: Variables, client_memory: PyTree) -> Variables:
        """A client's own model, from the server's."""
        return variables

    def gradient(self, visit: Visit, params: PyTree, gradient: PyTree) -> PyTree:
        """What the client's optimiser gets at each step."""
        return gradient

    def step(self, visit: Visit, step: PyTree) -> PyTree:
        """What is added to `params`, given the optimiser's step."""
        return step

    def reply(self, visit: Visit, trained: Variables) -> Reply:
        update = optax.tree.sub(trained, visit.server)
        return Reply(update=update, client_memory=visit.client_memory)

    def combine(self, tally: Tally) -> tuple[Variables, PyTree]:
        """The update for the server's optimiser, and the server's next memory."""
        return tally.update, tally.server_memory
