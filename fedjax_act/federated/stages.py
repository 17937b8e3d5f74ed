"""An upload's way from local training to the server's rule.

The order is: the attack, the clients' transform, privacy's clip, the aggregator or the mean,
privacy's noise, and the server's transform.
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
    WeightedSum,
    population_weight,
    weighted_mean,
    weighted_sum,
)
from fedjax_act.federated.algorithm import State
from fedjax_act.federated.freezing import Fixed
from fedjax_act.federated.loss import Variables
from fedjax_act.federated.options import Options
from fedjax_act.federated.transforms.privacy import clipped, private_mean
from fedjax_act.federated.transforms.robust import row_sum
from fedjax_act.federated.transforms.transform import Attack, Context, Stack
from fedjax_act.keys import Purpose, derive
from fedjax_act.trees import PyTree, all_finite, check_like, copied, leaf_paths


class Sent(NamedTuple):
    """One client's upload or, with an axis in front, the cohort's. On a stack it is flattened."""

    update: PyTree
    extra: PyTree


class Aggregate(NamedTuple):
    """`Tally` describes these."""

    update: Variables
    mean_update: Variables
    extra: PyTree
    share: jax.Array


@dataclass(frozen=True)
class Stages:
    options: Options
    fixed: Fixed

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
        states = {
            "attack": self.attack.state,
            "aggregator": aggregator and aggregator.init(jnp.zeros_like(flat(variables))),
            "transform": transform and transform.init(variables),
        }
        return jax.tree.map(copied, states)

    def client_state(self, variables: Variables) -> PyTree:
        return self.options.transform and self.options.transform.init(variables)

    def attacks(self, ids: jax.Array) -> jax.Array:
        return jnp.isin(ids, jnp.asarray(self.options.attackers, jnp.int32))

    def attacked(self, sent: Sent, state: State, client: jax.Array) -> Sent:
        if self.attack.update is None:
            return sent
        update = self.attack.update(sent.update, _context(state, Purpose.ATTACK, client))
        check_like("the attack's update", update, sent.update)
        update = optax.tree.where(self.attacks(client), update, sent.update)
        return sent._replace(update=self.fixed.zeroed(update))

    def transformed(
        self, update: Variables, own: PyTree, state: State, client: jax.Array
    ) -> tuple[Variables, PyTree]:
        """`own` is the client's state."""
        if self.options.transform is None:
            return update, own
        context = _context(state, Purpose.CLIENT_TRANSFORM, client)
        result = self.options.transform.update(update, own, context)
        check_like("the transform's update and state", result, (update, own))
        return result

    def clipped(self, sent: Sent) -> tuple[Sent, dict[str, jax.Array]]:
        """With what it logs."""
        if self.options.privacy is None:
            return sent, {}
        sent = sent._replace(update=self.fixed.zeroed(sent.update))
        sent, too_long = clipped(sent, self.options.privacy.clip)
        return sent, {"clipped_share": too_long.astype(jnp.float32)}

    def forged(
        self, stacked: Sent, own: PyTree, state: State, ids: jax.Array, votes: jax.Array
    ) -> tuple[Sent, PyTree, PyTree, jax.Array]:
        """The transformed stack with the attackers' rows; the clients' and the attack's states;
        and which rows stayed finite. The others are 0.
        """
        forge, attacks = self.attack.forge, self.attacks(ids) & votes
        assert forge is not None
        context, checks = _context(state, Purpose.ATTACK), []

        def with_forgery(rows: jax.Array, memory: PyTree) -> tuple[jax.Array, PyTree]:
            honest = Stack(rows=rows, votes=votes & ~attacks, clients=ids)
            row, memory = forge(honest, attacks.sum(), memory, context)
            checks.append(all_finite(row))
            return jnp.where(attacks[:, None], zero_unless(checks[-1], row)[None], rows), memory

        updates, memory = with_forgery(stacked.update, state.server_stage_state["attack"])
        extras = _on_rows(stacked.extra, lambda rows: with_forgery(rows, memory)[0], stays=True)
        finite = ~attacks | jnp.array(checks).all()
        if self.options.transform is not None:
            unflatten = _unflatten(state.variables)

            def transform(client: PyTree) -> PyTree:
                row, own, id, counts = client
                update, own = self.transformed(unflatten(row), own, state, id)
                return (
                    flat(zero_unless(counts & all_finite(update), update)),
                    own,
                    all_finite(update),
                )

            updates, own, sound = jax.lax.map(transform, (updates, own, ids, votes & finite))
            finite &= sound | ~votes
        return Sent(updates, extras), own, memory, finite

    def aggregate(
        self, state: State, cohort: Cohort, uploads: Sent, weights: jax.Array
    ) -> tuple[Aggregate, PyTree]:
        """Also gives the stages' next state. `uploads` is their stack, or else their sum."""
        options, states = self.options, dict(state.server_stage_state or {})
        weight, everyone = weights.sum(), population_weight(options.aggregation, cohort)
        share = weight / jnp.maximum(everyone, 1)
        if options.aggregator is not None:
            mean, states["aggregator"] = self._robust(state, uploads, weights > 0, cohort.ids)
        elif options.privacy is not None:
            key = derive(state.key, Purpose.PRIVACY, state.round)
            mean = private_mean(options.privacy, uploads, key)
            share = jnp.asarray(options.privacy.cohort / options.privacy.clients)
        else:
            if self.stacks:
                update = _unflatten(state.variables)(row_sum(uploads.update, weights))
                uploads = Sent(update, weighted_sum(uploads.extra, weights).total)
            mean = weighted_mean(uploads, weight)
        update = mean_update = mean.update
        if options.server_transform is not None:
            before = update, states["transform"]
            result = options.server_transform.update(
                *before, _context(state, Purpose.SERVER_TRANSFORM)
            )
            check_like("the server's transform's update and state", result, before)
            update, states["transform"] = result
            mean_update = update
        if options.aggregation == "population":  # The absent clients count, with updates of 0.
            total = WeightedSum(uploads.update, everyone)
            update = (
                optax.tree.scale(share, update)
                if options.server_transform
                else weighted_mean(*total)
            )
        update, mean_update = self.fixed.zeroed(update), self.fixed.zeroed(mean_update)
        return Aggregate(update, mean_update, mean.extra, share), states or None

    def with_positive_variances(self, variables: Variables, before: Variables) -> Variables:
        """A mean of variances is one, but noise or an attack can take it below 0."""
        if not self.options.has_stages:
            return variables
        leaves, structure = jax.tree.flatten(variables)
        return structure.unflatten(
            jnp.where(new <= 0, old / 2, new) if path[0] != "params" and path[-1] == "var" else new
            for path, new, old in zip(
                leaf_paths(before), leaves, jax.tree.leaves(before), strict=True
            )
        )

    def _robust(
        self, state: State, stacked: Sent, votes: jax.Array, ids: jax.Array
    ) -> tuple[Sent, PyTree]:
        aggregator, before = self.options.aggregator, state.server_stage_state["aggregator"]
        assert aggregator is not None

        def combine(rows: jax.Array, memory: PyTree) -> tuple[jax.Array, PyTree]:
            stack = Stack(rows=rows, votes=votes, clients=ids)
            result = aggregator.update(stack, memory, _context(state, Purpose.AGGREGATOR))
            check_like("the aggregator's row and state", result, (rows[0], memory))
            return optax.tree.where(votes.any(), result, (jnp.zeros_like(rows[0]), memory))

        def afresh(rows: jax.Array) -> jax.Array:
            return combine(rows, aggregator.init(jnp.zeros_like(rows[0])))[0]

        update, memory = combine(stacked.update, before)
        return Sent(_unflatten(state.variables)(update), _on_rows(stacked.extra, afresh)), memory


def flat(tree: PyTree) -> jax.Array:
    """As `ravel_pytree`, whose concatenation XLA's CPU backend makes ten times slower."""
    leaves, start = jax.tree.leaves(_as_floats(tree)), 0
    row = jnp.zeros(sum(leaf.size for leaf in leaves), jnp.float32)
    for leaf in leaves:
        row, start = jax.lax.dynamic_update_slice(row, leaf.ravel(), (start,)), start + leaf.size
    return row


def zero_unless(wanted: jax.Array, tree: PyTree) -> PyTree:
    return jax.tree.map(lambda leaf: jnp.where(wanted, leaf, 0), tree)


def _as_floats(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda leaf: jnp.asarray(leaf, jnp.float32), tree)


def _unflatten(like: PyTree) -> Callable[[jax.Array], PyTree]:
    return ravel_pytree(_as_floats(like))[1]


def _on_rows(
    stacked: PyTree, change: Callable[[jax.Array], jax.Array], stays: bool = False
) -> PyTree:
    """`change` gets flattened rows. It gives one row, or if the stack `stays`, all of them."""
    if not jax.tree.leaves(stacked):
        return stacked
    unflatten = _unflatten(jax.tree.map(lambda leaf: leaf[0], stacked))
    return (jax.vmap(unflatten) if stays else unflatten)(change(jax.vmap(flat)(stacked)))


def _context(state: State, purpose: Purpose, client: jax.Array | None = None) -> Context:
    key = derive(state.key, purpose, state.round, *[client] * (client is not None))  # type: ignore
    return Context(key=key, round=state.round, client=client)
