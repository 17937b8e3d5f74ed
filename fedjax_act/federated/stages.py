"""An upload's way from local training to the server's rule.

The order is: the attack, the clients' transform, privacy's clip, the aggregator or the mean,
privacy's noise, and the server's transform. Each sees only the variables that the rule uploads,
with None in the place of the others.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.flatten_util import ravel_pytree

from fedjax_act.data.clients import Cohort
from fedjax_act.federated.aggregation import (
    population_weight,
    weighted_mean,
    weighted_sum,
)
from fedjax_act.federated.freezing import Fixed
from fedjax_act.federated.keywords import Options
from fedjax_act.federated.loss import Variables
from fedjax_act.federated.sharing import Sharing
from fedjax_act.federated.state import State
from fedjax_act.federated.transforms.privacy import clipped, private_mean
from fedjax_act.federated.transforms.robust import row_sum
from fedjax_act.federated.transforms.transform import Attack, Context, Stack
from fedjax_act.keys import Purpose, derive
from fedjax_act.trees import PyTree, check_like, copied, leaf_paths, take_rows


class Sent(NamedTuple):
    """One client's upload or, with an axis in front, the cohort's. On a stack it is flattened."""

    update: PyTree
    extra: PyTree


class Replies(NamedTuple):
    """What a cohort's training comes to. It is all that the server's half of a round needs.

    Attributes:
        cohort: The clients that replied.
        uploads: Their weighted sum or, where a stage needs each of them, their stack.
        finite: Whether each member stayed finite, [cohort].
        loss_sums: Each member's loss, summed over the samples that it trained on, [cohort].
        loss_weights: What those samples weigh in that sum, [cohort].
        samples: The number of those samples, [cohort].
        metrics: The weighted means of what the members logged.
        kept: The members' next rows of each of the state's tables.
        keeps: For each table, whether a member's row is to be written, [cohort].
        stage_state: `State.server_stage_state`, which an attack may have moved on.
    """

    cohort: Cohort
    uploads: Sent
    finite: jax.Array
    loss_sums: jax.Array
    loss_weights: jax.Array
    samples: jax.Array
    metrics: dict[str, jax.Array]
    kept: dict[str, PyTree]
    keeps: dict[str, PyTree]
    stage_state: PyTree


class Aggregate(NamedTuple):
    """The fields of `Tally` that come from the uploads."""

    update: Variables
    mean_update: Variables
    extra: PyTree
    share: jax.Array


@dataclass(frozen=True)
class Stages:
    """The attack, the transforms, the aggregator and privacy. Without them, each does nothing."""

    options: Options
    fixed: Fixed
    sharing: Sharing

    @property
    def attack(self) -> Attack:
        return self.options.attack or Attack()

    @property
    def forges(self) -> bool:
        return self.attack.forge is not None

    @property
    def stacks(self) -> bool:
        """Whether the cohort's uploads are kept side by side. Else they are summed as they come."""
        return self.forges or self.options.aggregator is not None

    def server_state(self, variables: Variables) -> PyTree:
        aggregator, transform = self.options.aggregator, self.options.server_transform
        uploaded = self.sharing.uploaded(variables)
        states = {
            "attack": self.attack.state,
            "aggregator": aggregator and aggregator.init(jnp.zeros_like(flat(uploaded))),
            "transform": transform and transform.init(uploaded),
        }
        return jax.tree.map(copied, states)

    def client_state(self, variables: Variables) -> PyTree:
        transform = self.options.transform
        return transform and transform.init(self.sharing.uploaded(variables))

    def update_unflattener(self, state: State) -> Callable[[jax.Array], Variables]:
        """Returns the function from a row of the stack to the update that it holds."""
        return unflattener(self.sharing.uploaded(state.variables))

    def attacks(self, ids: jax.Array) -> jax.Array:
        """Returns whether each of these clients is an attacker."""
        return jnp.isin(ids, jnp.asarray(self.options.attackers, jnp.int32))

    def batch_attack(self, client: jax.Array) -> Callable[[PyTree], PyTree]:
        """Returns the function that spoils a batch if this client is an attacker."""
        spoil = self.attack.batch
        if spoil is None:
            return lambda batch: batch
        attacks = self.attacks(client)
        return lambda batch: optax.tree.where(attacks, spoil(batch), batch)

    def attacked(self, sent: Sent, state: State, client: jax.Array) -> Sent:
        if self.attack.update is None:
            return sent
        update = self.attack.update(sent.update, context_for(state, Purpose.ATTACK, client))
        check_like("the attack's update", update, sent.update)
        update = optax.tree.where(self.attacks(client), update, sent.update)
        return sent._replace(update=self.fixed.zeroed(update))

    def transformed(
        self, update: Variables, own: PyTree, state: State, client: jax.Array
    ) -> tuple[Variables, PyTree]:
        """Returns the client's transformed update, and the next value of its `own` state."""
        assert self.options.transform is not None
        context = context_for(state, Purpose.CLIENT_TRANSFORM, client)
        result = self.options.transform.update(update, own, context)
        check_like("the transform's update and state", result, (update, own))
        return result

    def clipped(self, sent: Sent) -> tuple[Sent, dict[str, jax.Array]]:
        """Returns the upload within privacy's clip, and what that logs."""
        if self.options.privacy is None:
            return sent, {}
        sent = sent._replace(update=self.fixed.zeroed(sent.update))
        sent, too_long = clipped(sent, self.options.privacy.clip)
        return sent, {"clipped_share": too_long.astype(jnp.float32)}

    def aggregate(
        self, state: State, replies: Replies, weights: jax.Array
    ) -> tuple[Aggregate, PyTree]:
        """Returns the aggregate of the replies, and the stages' next state."""
        options, uploads = self.options, replies.uploads
        states = dict(replies.stage_state or {})
        weight = weights.sum()
        everyone = population_weight(options.aggregation, replies.cohort)
        share = weighted_mean(weight, everyone)
        if options.aggregator is not None:
            mean, states["aggregator"] = self._robust(state, replies, weights > 0)
        elif options.privacy is not None:
            key = derive(state.key, Purpose.PRIVACY, state.round)
            mean = private_mean(options.privacy, uploads, key)
            share = jnp.asarray(options.privacy.cohort / options.privacy.clients)
        else:
            if self.stacks:
                update = self.update_unflattener(state)(row_sum(uploads.update, weights))
                uploads = Sent(update, weighted_sum(uploads.extra, weights).total)
            mean = weighted_mean(uploads, weight)
        mean_update = mean.update
        if options.server_transform is not None:
            before = mean_update, states["transform"]
            context = context_for(state, Purpose.SERVER_TRANSFORM)
            result = options.server_transform.update(*before, context)
            check_like("the server's transform's update and state", result, before)
            mean_update, states["transform"] = result
        # Under "population" the absent clients count too, with updates of 0.
        if options.aggregation != "population":
            update = mean_update
        elif options.server_transform is not None:
            update = optax.tree.scale(share, mean_update)
        else:
            update = weighted_mean(uploads.update, everyone)

        def whole(update: Variables) -> Variables:
            return self.sharing.filled(self.fixed.zeroed(update), state.variables)

        return Aggregate(whole(update), whole(mean_update), mean.extra, share), states or None

    def with_positive_variances(self, variables: Variables, before: Variables) -> Variables:
        """Halves a variance that noise or an attack would take below 0."""
        if not self.options.has_stages:
            return variables
        leaves, structure = jax.tree.flatten(variables)
        return structure.unflatten(
            jnp.where(new <= 0, old / 2, new) if path[0] != "params" and path[-1] == "var" else new
            for path, new, old in zip(
                leaf_paths(before), leaves, jax.tree.leaves(before), strict=True
            )
        )

    def _robust(self, state: State, replies: Replies, votes: jax.Array) -> tuple[Sent, PyTree]:
        """Returns what the aggregator makes of the stack, and its next state."""
        aggregator = self.options.aggregator
        assert aggregator is not None

        def combine(rows: jax.Array, memory: PyTree) -> tuple[jax.Array, PyTree]:
            if rows.size == 0:  # The rule uploads no variables.
                return rows[0], memory
            stack = Stack(rows=rows, votes=votes, clients=replies.cohort.ids)
            result = aggregator.update(stack, memory, context_for(state, Purpose.AGGREGATOR))
            check_like("the aggregator's row and state", result, (rows[0], memory))
            return optax.tree.where(votes.any(), result, (jnp.zeros_like(rows[0]), memory))

        update, memory = combine(replies.uploads.update, replies.stage_state["aggregator"])
        extra = replies.uploads.extra
        if jax.tree.leaves(extra):
            rows = jax.vmap(flat)(extra)
            row, _ = combine(rows, aggregator.init(jnp.zeros_like(rows[0])))
            extra = unflattener(take_rows(extra, 0))(row)
        return Sent(self.update_unflattener(state)(update), extra), memory


def flat(tree: PyTree) -> jax.Array:
    """Does what `ravel_pytree` does, whose concatenation is ten times slower on a CPU."""
    leaves = jax.tree.leaves(_as_floats(tree))
    row = jnp.zeros(sum(leaf.size for leaf in leaves), jnp.float32)
    start = 0
    for leaf in leaves:
        row = jax.lax.dynamic_update_slice(row, leaf.ravel(), (start,))
        start += leaf.size
    return row


def zero_unless(wanted: jax.Array, tree: PyTree) -> PyTree:
    return jax.tree.map(lambda leaf: jnp.where(wanted, leaf, 0), tree)


def _as_floats(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda leaf: jnp.asarray(leaf, jnp.float32), tree)


def unflattener(like: PyTree) -> Callable[[jax.Array], PyTree]:
    """Returns the inverse of `flat`, for trees shaped like this one."""
    _, unflatten = ravel_pytree(_as_floats(like))
    return unflatten


def context_for(state: State, purpose: Purpose, client: jax.Array | None = None) -> Context:
    if client is None:
        return Context(key=derive(state.key, purpose, state.round), round=state.round)
    key = derive(state.key, purpose, state.round, client)
    return Context(key=key, round=state.round, client=client)
