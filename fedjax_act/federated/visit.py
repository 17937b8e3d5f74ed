"""What a rule is told on a client, and what it can ask that client to compute."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import optax

from fedjax_act.errors import InputError
from fedjax_act.federated.loss import LossOutput, Variables
from fedjax_act.trees import PyTree


class Learner(NamedTuple):
    """A model in training, with what its next step needs. Get one from `Visit.learner`.

    Attributes:
        variables: The model as it is now.
        optimizer_state: That of the clients' optimiser.
        constraint_state: That of the optimiser of PN's multipliers.
    """

    variables: Variables
    optimizer_state: optax.OptState
    constraint_state: optax.OptState

    @property
    def params(self) -> PyTree:
        """The trained values among the variables."""
        return self.variables["params"]

    def with_params(self, params: PyTree) -> "Learner":
        """Returns the learner with other `params`, and all else as it is."""
        return self._replace(variables={**self.variables, "params": params})


class KnowsRate:
    _rate: jax.Array | None

    @property
    def rate(self) -> jax.Array:
        """The clients' learning rate in this round."""
        if self._rate is None:
            raise InputError(
                "this rule reads the clients' learning rate, which a ready-made optimiser does "
                "not tell. Give `federate` its `rate`, or give a run a function of the rate, "
                "such as optax.adam, as its optimiser."
            )
        return self._rate


@dataclass(frozen=True, kw_only=True)
class Visit(KnowsRate):
    """What a client knows during one round. The round makes these, and a `Rule` reads them.

    Attributes:
        own: The client's own model, from `Rule.personalize`. By default it is the server's.
        start: The variables from which the round trains the client, from `Rule.start_from`.
        server: The server's variables.
        server_memory: What the server has sent of its memory, which is all of it by default.
        client_memory: What the rule keeps on this client.
        round: The number of rounds that were done when the client started.
        staleness: The rounds that will have ended before its reply arrives. It is 0 unless rounds
            are asynchronous.
        steps: The number of steps that the client takes in this round, or in this `fit`.
        step: How many of those are done. None outside a step.
        client: The client's id.
        size: The number of its samples.
        key: A random key of the rule's own. It is new for each client, round and step.
        batch: The step's samples, after augmentation. None outside a step.
        mask: True for the batch's real samples, [batch]. The others are padding.
        prepared: What `Rule.before_training` returned, or since then `Rule.each_step`.
    """

    own: Variables
    start: Variables
    server: Variables
    server_memory: PyTree
    client_memory: PyTree
    round: jax.Array
    staleness: jax.Array
    steps: jax.Array
    client: jax.Array
    size: jax.Array
    key: jax.Array
    step: Any = None
    batch: PyTree = None
    mask: Any = None
    prepared: PyTree = None
    _rate: jax.Array | None
    _trainer: Any = None  # the round's `LocalTraining`
    _variables: Any = None  # as they are now; a loss takes all but "params" from these
    _loss_key: Any = None
    _on_next_batch: Any = None  # In a step, it moves a visit to the batch that follows.

    def loss(self, params: PyTree) -> jax.Array:
        """Returns the task's loss at `params`: in a step on its batch, and else on all samples."""
        if self.batch is None:
            return self.mean(lambda visit: visit.loss(params))
        return self.forward(params).loss

    def loss_gradient(self, params: PyTree) -> PyTree:
        """Returns the gradient that the round would take at `params`, on the samples of `loss`.

        It is that of `Rule.local_loss`, with PN's constraints. Statistics are left as they are.
        """
        if self.batch is None:
            return self.mean(lambda visit: visit.loss_gradient(params))
        return self._trainer.gradient(self, params)[1]

    def forward(self, params: PyTree) -> LossOutput:
        """Returns the loss function's whole output at `params`, with logits and features.

        It needs a batch. Within one step, each call has the same dropout and noise.
        """
        if self.batch is None:
            raise InputError("visit.forward needs a batch. Outside a step, call it in visit.mean.")
        return self._trainer.forward(self, params)

    def mean(self, function: Callable[["Visit"], PyTree]) -> PyTree:
        """Averages over all of the client's samples, without augmentation.

        Args:
            function: Gets a `Visit` with each batch in turn, and returns a pytree of means over
                the samples that its `mask` marks.
        """
        return self._trainer.mean(self, function)

    def fit(
        self,
        start: Variables,
        objective: Any = None,
        *,
        epochs: int | None = None,
        steps: int | None = None,
        trainable: str | Sequence[str] | None = None,
        optimizer: optax.GradientTransformation | None = None,
        order: int = 0,
    ) -> Variables:
        """Runs the local loop on this client once more, and returns the variables that it ends at.

        The optimiser starts afresh. Batch statistics and PN's multipliers move as they do in the
        round's own training. Nothing of this counts toward `train_loss`.

        Args:
            start: The variables to train. `visit.start` stays the round's.
            objective: By default it is the task's loss. Give a function with the arguments of
                `Rule.local_loss`, or a `Rule` such as `FedProx(0.1)`, whose `local_loss`,
                `each_step`, `gradient` and `step` are then called.
            epochs: Passes over the client's samples. By default it trains as long as the round.
            steps: In place of `epochs`, the number of steps.
            trainable: Patterns of the layers that move, by their names in the model. A built-in
                model's last layer is "head". A "!" in front takes layers out. By default all move.
            optimizer: An optax optimiser, in place of the clients'.
            order: With 0, the batches and their random draws are those of the round's own
                training. Each other number gives others.
        """
        if self.batch is not None:
            raise InputError("visit.fit goes through all batches, so call it outside a step.")
        training = self._trainer.another(objective, epochs, steps, trainable, optimizer, order)
        return training.fit(self, start)

    def next_batch(self) -> "Visit":
        """Returns this step's visit with the epoch's next batch. After the last comes the first."""
        self._need_step("next_batch")
        return self._on_next_batch(self)

    def learner(self, variables: Variables) -> Learner:
        """Returns a second model to train beside the round's own, step by step.

        Return it from `Rule.before_training`, and move it on in `Rule.each_step`.
        """
        return self._trainer.learner(variables)

    def differentiate(self, learner: Learner, at: PyTree = None) -> tuple[PyTree, Learner]:
        """Returns the task's gradient on the step's batch, with PN's constraints, and the learner.

        The learner comes back with the statistics and multipliers that this pass leaves.

        Args:
            learner: The model.
            at: The `params` at which the pass runs. By default they are the learner's.
        """
        self._need_step("differentiate")
        return self._trainer.differentiate(self, learner, learner.params if at is None else at)

    def descend(self, learner: Learner, gradient: PyTree) -> Learner:
        """Returns the learner after one step of the clients' optimiser on this gradient."""
        self._need_step("descend")
        return self._trainer.descend(self, learner, gradient)

    def _need_step(self, method: str) -> None:
        if self._on_next_batch is None:
            raise InputError(f"visit.{method} works only in a step, as in each_step or gradient.")
