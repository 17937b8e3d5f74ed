"""Where algorithms differ: the hooks that the one round calls, and what passes between them."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from fedjax_act.errors import InputError
from fedjax_act.federated.loss import LossOutput, Variables
from fedjax_act.federated.visit import KnowsRate, Visit
from fedjax_act.nn.population import decay_mask
from fedjax_act.trees import PyTree, check_like

FORWARDS_IN_A_STEP = 3  # A training step costs as much as so many forward passes.


@jax.tree_util.register_dataclass
@dataclass(frozen=True, kw_only=True)
class Reply:
    """What a client's round comes to. The server gets weighted means over the cohort.

    Attributes:
        update: Shaped like the variables. Its mean is added to the server's. Only the entries
            of `Rule.uploaded_variables` are sent, without constants, which the loss never writes.
        extra: A second upload, of any shape.
        client_memory: What the client keeps for its next round.
        metrics: Numbers to log, by name. Their means reach `RoundInfo.metrics`, and in a run,
            `metrics.jsonl` and the curves.
    """

    update: Variables
    extra: PyTree = None
    client_memory: PyTree = None
    metrics: dict[str, Any] | None = None


@dataclass(frozen=True, kw_only=True)
class Arrival:
    """What the server knows when one reply comes. Its models have only the uploaded variables.

    Attributes:
        client: Whose reply it is.
        staleness: The rounds that have ended since the client started.
        start: The server's model as it was then.
        server: The server's model now.
    """

    client: jax.Array
    staleness: jax.Array
    start: Variables
    server: Variables

    def from_server(self, update: Variables) -> Variables:
        """Returns the way from `server` to the client's model, given the way from `start`."""
        return optax.tree.add(update, optax.tree.sub(self.start, self.server))


@dataclass(frozen=True, kw_only=True)
class Tally(KnowsRate):
    """What the server knows once the cohort has replied.

    Attributes:
        update: The aggregate of the replies' updates, which FedAvg adds to the server's model.
        extra: The weighted mean of the replies' extras.
        share: The cohort's part of the whole federation's weight, from 0 to 1.
        server: The server's variables, before this round's update.
        server_memory: What the rule keeps on the server.
        round: The number of rounds done.
        mean_update: The weighted mean of the updates. It is `update`, except that the
            "population" aggregation does not shrink it.
        key: A random key of the rule's own, which is new in each round.
        replies: The number of clients whose replies count. Under privacy, their mean number.
    """

    update: Variables
    extra: PyTree
    share: jax.Array
    server: Variables
    server_memory: PyTree
    round: jax.Array
    mean_update: Variables
    key: jax.Array
    replies: jax.Array
    _rate: jax.Array | None
    _rate_factor: jax.Array | None

    @property
    def rate_factor(self) -> jax.Array:
        """The share of the clients' full learning rate that the schedule gives this round."""
        if self._rate_factor is None:
            raise InputError(
                "this rule follows the decay of the clients' learning rate, which a function that "
                "makes an optimiser does not tell. Give `federate` its `rate`."
            )
        return self._rate_factor


class Rule:
    """FedAvg. An algorithm is a subclass that overrides the methods in which it differs.

    The methods are traced by JAX, so they are pure: they change nothing on `self`, and choose by
    `jnp.where`, not `if`. In a round, the server calls `broadcast`. Each client calls
    `personalize`, `start_from` and `before_training`, then `local_loss`, `each_step`, `gradient`
    and `step` for each batch, and then `reply`. The server calls `on_arrival` for each reply, and
    then `combine`, `tested_model` and `server_metrics`. To be tested, a client calls
    `personalize`, `adapt` and `predict`.

    Attributes:
        unsupported: The stages under which the rule would not work, each with the reason. They go
            by the keywords of `fedavg`, such as "privacy". An attack on batches alone is allowed.

    Example:
        >>> class SignSGD(fa.Rule):
        ...     def gradient(self, visit, params, gradient):
        ...         return jax.tree.map(jnp.sign, gradient)
        >>> loss = lambda variables, key, batch, mask: variables["params"] * batch.mean(where=mask)
        >>> algorithm = fa.federate(SignSGD(), loss, optax.sgd(0.5), batch_size=2)
        >>> state = algorithm.init(jax.random.key(0), {"params": 0.0})
        >>> cohort = fa.Clients.from_indices([[0, 1]]).cohort([0])
        >>> float(algorithm.step(state, jnp.array([3.0, 5.0]), cohort)[0].variables["params"])
        -0.5
    """

    unsupported: ClassVar[Mapping[str, str]] = {}

    def server_memory(self, variables: Variables) -> PyTree:
        """Returns the first value of what the server keeps between rounds."""
        return None

    def broadcast(self, server_memory: PyTree) -> PyTree:
        """Returns what the server sends of its memory, beside the model.

        Clients find it in `visit.server_memory`, and it counts as their download.
        """
        return server_memory

    def uploaded_variables(self, variables: Variables) -> PyTree:
        """Returns the variables whose update a client sends. Leave out the others, or put None.

        The rest of `Reply.update` never leaves the client: it is no traffic, and no attack,
        transform, aggregator, clip or noise sees it. The tally has zeros there, so the server
        keeps its first values. To keep a client's own, use `client_memory` and `personalize`.
        The choice may depend on names and shapes, but not on values.
        """
        return variables

    def downloaded_variables(self, variables: Variables) -> PyTree:
        """Returns the variables that count as a client's download, in the same form.

        By default they are the uploaded ones, since the server changes no others.
        """
        return self.uploaded_variables(variables)

    def client_memory(self, variables: Variables) -> PyTree:
        """Returns the first value of what each client keeps between its rounds."""
        return None

    def personalize(self, variables: Variables, client_memory: PyTree) -> Variables:
        """Makes a client's own model from the server's. The client is tested with it.

        Unless `start_from` says otherwise, the round also trains from it.
        """
        return variables

    def start_from(self, visit: Visit) -> Variables:
        """Returns the variables from which the round trains the client, and which `reply` gets.

        Where the client's own model trains apart from the shared one, return `visit.server`.
        """
        return visit.own

    def trainable(self, variables: Variables) -> Sequence[str] | None:
        """Returns the patterns of the layers that the round trains, as for `visit.fit`."""
        return None

    def before_training(self, visit: Visit) -> PyTree:
        """Returns what the client's later hooks find in `visit.prepared`, for this round."""
        return None

    def local_loss(self, visit: Visit, params: PyTree, output: LossOutput) -> jax.Array:
        """Returns the number that the client descends on, given the loss's `output` at `params`.

        The round differentiates it. `train_loss` stays the task's own loss.
        """
        return output.loss

    def each_step(self, visit: Visit, params: PyTree, output: LossOutput) -> PyTree:
        """Returns the next `visit.prepared`, which carries a value from one step to the next.

        It is called before the step moves `params`, with the loss's `output` there.
        """
        return visit.prepared

    def gradient(self, visit: Visit, params: PyTree, gradient: PyTree) -> PyTree:
        """Returns what the client's optimiser gets at each step."""
        return gradient

    def step(self, visit: Visit, step: PyTree) -> PyTree:
        """Returns what is added to `params`, given the optimiser's step."""
        return step

    def reply(self, visit: Visit, trained: Variables) -> Reply:
        """Returns what the client uploads, keeps and logs, given its trained variables."""
        update = optax.tree.sub(trained, visit.server)
        return Reply(update=update, client_memory=visit.client_memory)

    def on_arrival(self, arrival: Arrival, update: Variables) -> Variables:
        """Returns what one client's update counts as in the mean, once it has reached the server.

        By default, a stale update of the weights is left as it is. That of batch statistics, and of
        PN's mu, gamma and multipliers, leads from the server's values to the client's. Several
        stale updates would otherwise overshoot together, and could take a variance below 0.
        """
        from_server, params = arrival.from_server(update), update["params"]
        params = jax.tree.map(
            lambda is_weight, as_sent, rebased: as_sent if is_weight else rebased,
            *(decay_mask(params), params, from_server["params"]),
        )
        return {**from_server, "params": params}

    def combine(self, tally: Tally) -> tuple[Variables, PyTree]:
        """Returns the update for the server's optimiser, and the server's next memory."""
        return tally.update, tally.server_memory

    def tested_model(self, tally: Tally, variables: Variables, server_memory: PyTree) -> Variables:
        """Returns the model to test and export, given the server's next variables and memory.

        Clients still train from `variables`. The result is `State.tested`.
        """
        return variables

    def server_metrics(self, tally: Tally) -> dict[str, Any]:
        """Returns the server's numbers to log, by name, as `Reply.metrics` does for clients."""
        return {}

    def further_traffic(self, tally: Tally) -> tuple[PyTree, PyTree]:
        """Returns the arrays that count in a client's upload and download, beside its variables."""
        return tally.extra, self.broadcast(tally.server_memory)

    def relative_work(self, epochs: ArrayLike) -> ArrayLike:
        """Returns a job's computing as a multiple of FedAvg's, given the round's local epochs.

        A job's simulated time grows by this factor. A forward pass is a third of a step. Under
        `local_steps`, the epochs are a fraction, which differs between clients and is traced.
        """
        return 1

    def adapt(self, visit: Visit) -> Variables:
        """Returns the model with which the client is tested, which it does not keep.

        The visit has the client's training samples and no others, as for `visit.fit(visit.own)`.
        Its round is the last one. In a run, its rate is that of `--fine-tune-lr`.
        """
        return visit.own

    def predict(
        self, logits: jax.Array, features: Any, server_memory: PyTree, client_memory: PyTree
    ) -> jax.Array:
        """Returns the outputs on which a client is scored, given its model's on a test batch.

        `features` are as in `LossOutput`, and `server_memory` is what `broadcast` gives.
        """
        return logits

    def for_whole_model(self, variables: Variables) -> "Rule":
        """Returns the rule to use under `freeze`, where no other hook sees the frozen parameters.

        A rule that picks layers by what they hold can pick them here, from the whole model.
        """
        return self


def overrides(rule: Rule, method: str) -> bool:
    return getattr(getattr(rule, method), "__func__", None) is not getattr(Rule, method)


def is_personal(rule: Rule) -> bool:
    """Returns whether the rule tests a client with anything but the server's model."""
    return any(overrides(rule, method) for method in ("personalize", "adapt", "predict"))


def check_reply(reply: Reply, visit: Visit) -> Reply:
    if not isinstance(reply, Reply):
        raise InputError(f"reply must return a Reply, not a {type(reply).__name__}.")
    check_like("reply's client_memory", reply.client_memory, visit.client_memory)
    pairs = zip(*map(jax.tree.leaves, (reply.client_memory, visit.client_memory)), strict=True)
    if any(_holds_floats(new) and not _holds_floats(old) for new, old in pairs):
        raise InputError("client_memory starts as integers, and gets floats. Start it at 0.0.")
    return reply


def check_metrics(method: str, metrics: Any, taken: Collection[str]) -> dict[str, jax.Array]:
    """Returns what a rule's `method` has logged, as floats. The names in `taken` are refused."""
    if not isinstance(metrics, Mapping):
        raise InputError(f"{method}'s metrics must be a dict of numbers, by name.")
    for name, value in metrics.items():
        if not isinstance(name, str) or jnp.shape(value) != ():
            raise InputError(f"{method}'s metric {name!r} must be one number, named by a string.")
        if name in taken:
            raise InputError(f"the clients and the server both log {name!r}. Rename one.")
    return {name: jnp.asarray(value, jnp.float32) for name, value in metrics.items()}


def _holds_floats(leaf: Any) -> bool:
    return jnp.issubdtype(jnp.result_type(leaf), jnp.floating)


def with_scaled_params(update: Variables, factor: jax.Array) -> Variables:
    """Scales only the update of `params`. A longer step could turn a variance negative."""
    return {**update, "params": optax.tree.scale(factor, update["params"])}
