"""pFedMe, from "Personalized Federated Learning with Moreau Envelopes" (Dinh et al., 2020)."""

from dataclasses import dataclass

import jax
from jax.typing import ArrayLike
from optax import tree

from fedjax_act.errors import check_number, check_whole
from fedjax_act.federated.loss import LossOutput, Variables
from fedjax_act.federated.rule import Reply, Rule
from fedjax_act.federated.visit import Learner, Visit
from fedjax_act.trees import PyTree


@dataclass(frozen=True)
class PFedMe(Rule):
    """pFedMe (Dinh et al., 2020): the shared model w follows a personal one that is held near it.

    On each batch, the personal model p takes plain steps on `loss + lam / 2 * |p - w|^2`. The
    optimiser then moves w by the gradient `lam * (w - p)`. As in the authors' code, p begins each
    round as the server's model, and goes on from batch to batch. A client is tested with its last
    p. The paper's beta is the server's rate.

    Attributes:
        lam: How closely the two models are tied.
        inner_steps: The personal model's steps on each batch, K in the paper.
        inner_rate: Their learning rate.
    """

    lam: ArrayLike = 15.0
    inner_steps: int = 5
    inner_rate: ArrayLike = 0.01

    def __post_init__(self) -> None:
        check_number("lam", self.lam, "above 0", lambda value: value > 0)
        check_whole("inner_steps", self.inner_steps)
        check_number("inner_rate", self.inner_rate, "above 0", lambda value: value > 0)

    def relative_work(self, epochs: ArrayLike) -> ArrayLike:
        return self.inner_steps

    def client_memory(self, variables: Variables) -> Variables:
        return variables

    def personalize(self, variables: Variables, client_memory: Variables) -> Variables:
        return client_memory

    def start_from(self, visit: Visit) -> Variables:
        return visit.server

    def before_training(self, visit: Visit) -> Learner:
        return visit.learner(visit.server)

    def each_step(self, visit: Visit, params: PyTree, output: LossOutput) -> Learner:
        def inner_step(_: jax.Array, own: Learner) -> Learner:
            gradient, own = visit.differentiate(own)
            gradient = tree.add_scale(gradient, self.lam, tree.sub(own.params, params))
            return own.with_params(tree.sub(own.params, tree.scale(self.inner_rate, gradient)))

        return jax.lax.fori_loop(0, self.inner_steps, inner_step, visit.prepared)

    def gradient(self, visit: Visit, params: PyTree, gradient: PyTree) -> PyTree:
        return tree.scale(self.lam, tree.sub(params, visit.prepared.params))

    def reply(self, visit: Visit, trained: Variables) -> Reply:
        return Reply(update=tree.sub(trained, visit.server), client_memory=visit.prepared.variables)
