"""Attackers that do not train, but forge their uploads from those of the honest clients."""

from collections.abc import Callable
from dataclasses import replace

import jax
import jax.numpy as jnp

from fedjax_act.data.clients import Cohort, without_samples
from fedjax_act.errors import InputError
from fedjax_act.federated.rule import Rule, overrides
from fedjax_act.federated.stages import (
    Replies,
    Sent,
    Stages,
    context_for,
    flat,
    unflattener,
    zero_unless,
)
from fedjax_act.federated.state import State
from fedjax_act.federated.transforms.transform import Stack
from fedjax_act.keys import Purpose
from fedjax_act.trees import PyTree, all_finite, take_rows

NEEDS_A_WHOLE_ROUND = (
    "an attack that forges needs all honest uploads of a round at once, and replies that arrive "
    "one by one do not give it those. Choose another attack."
)


def check_can_forge(rule: Rule, cohort: Cohort) -> None:
    is_asynchronous = cohort.briefing is not None and cohort.briefing.versions is not None
    if is_asynchronous or overrides(rule, "on_arrival"):
        raise InputError(NEEDS_A_WHOLE_ROUND)


def train_with_forgers(
    train: Callable[[Cohort], Replies], stages: Stages, state: State, cohort: Cohort
) -> Replies:
    """Has the honest members `train`, and returns their replies with the attackers' forgeries."""
    attacks = stages.attacks(cohort.ids)
    honest = train(replace(without_samples(cohort, attacks), padded=True))
    forged = _forge(stages, state, honest._replace(cohort=cohort), attacks)
    if stages.options.transform is None:
        return forged
    return _transform(stages, state, forged)


def _forge(stages: Stages, state: State, replies: Replies, attacks: jax.Array) -> Replies:
    forge = stages.attack.forge
    assert forge is not None
    votes = replies.finite & (replies.cohort.sizes > 0)
    forgers = attacks & votes
    context = context_for(state, Purpose.ATTACK)

    def with_forgery(rows: jax.Array, memory: PyTree) -> tuple[jax.Array, PyTree, jax.Array]:
        honest = Stack(rows=rows, votes=votes & ~forgers, clients=replies.cohort.ids)
        row, memory = forge(honest, forgers.sum(), memory, context)
        finite = all_finite(row)
        return jnp.where(forgers[:, None], zero_unless(finite, row)[None], rows), memory, finite

    updates, memory, finite = with_forgery(replies.uploads.update, replies.stage_state["attack"])
    extras = replies.uploads.extra
    if jax.tree.leaves(extras):
        rows, _, extra_is_finite = with_forgery(jax.vmap(flat)(extras), memory)
        extras = jax.vmap(unflattener(take_rows(extras, 0)))(rows)
        finite &= extra_is_finite
    return replies._replace(
        uploads=Sent(updates, extras),
        finite=replies.finite & (finite | ~forgers),
        stage_state=replies.stage_state | {"attack": memory},
    )


def _transform(stages: Stages, state: State, replies: Replies) -> Replies:
    """Applies the clients' transform to each row, since a forgery must pass through it too."""
    cohort, unflatten = replies.cohort, stages.update_unflattener(state)
    present = cohort.sizes > 0

    def transform(client: PyTree) -> PyTree:
        row, own_state, id, votes = client
        update, own_state = stages.transformed(unflatten(row), own_state, state, id)
        finite = all_finite(update)
        return flat(zero_unless(votes & finite, update)), own_state, finite

    states = take_rows(state.client_transform_state, cohort.state_rows)
    clients = (replies.uploads.update, states, cohort.ids, replies.finite & present)
    updates, states, stayed_finite = jax.lax.map(transform, clients)
    finite = replies.finite & (stayed_finite | ~present)
    return replies._replace(
        uploads=replies.uploads._replace(update=updates),
        finite=finite,
        kept=replies.kept | {"client_transform_state": states},
        keeps=replies.keeps | {"client_transform_state": finite & present},
    )
