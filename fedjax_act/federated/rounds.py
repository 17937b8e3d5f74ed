"""The round that all algorithms share: the cohort trains, and the server applies its replies.

These functions see only the variables that train. `federate.py` takes the others out.
"""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import optax

from fedjax_act.data.clients import Cohort, without_samples
from fedjax_act.errors import InputError, check_whole
from fedjax_act.federated.aggregation import client_weight, weighted_mean
from fedjax_act.federated.briefing import Briefing
from fedjax_act.federated.cohort_training import first_memory, map_cohort, visit_client
from fedjax_act.federated.forgery import check_can_forge, train_with_forgers
from fedjax_act.federated.local import count_samples, moving_part
from fedjax_act.federated.loss import Variables
from fedjax_act.federated.recipe import Recipe
from fedjax_act.federated.rule import Tally, check_metrics, overrides
from fedjax_act.federated.stages import Aggregate, Replies
from fedjax_act.federated.state import TABLES, RoundInfo, State, tables_of
from fedjax_act.federated.transforms.transform import size_after
from fedjax_act.keys import Purpose, derive
from fedjax_act.trees import PyTree, all_finite, check_like, copied, count_bytes


def init(recipe: Recipe, key: jax.Array, variables: Variables, clients: int | None) -> State:
    """Returns the state before the first round."""
    rule, options, stages = recipe.rule, recipe.options, recipe.stages
    round = jnp.zeros((), jnp.int32)
    row = {
        "client_optimizer_state": None,
        "client_memory": first_memory(recipe, variables),
        "client_transform_state": stages.client_state(variables),
    }
    moving = moving_part(variables["params"], rule.trainable(variables))
    if options.keep_momentum:
        row["client_optimizer_state"] = recipe.optimizer_at(round).init(moving)
    tables = row
    if options.keep_momentum or row["client_memory"] is not None or jax.tree.leaves(row):
        count = check_whole("Where clients keep momentum or memory, init's clients", clients)
        tables = jax.tree.map(lambda leaf: jnp.repeat(copied(leaf)[None], count, axis=0), row)
    return State(
        variables=variables,
        tested_variables=variables if overrides(rule, "tested_model") else None,
        round=round,
        diverged=jnp.zeros((), bool),
        key=jnp.copy(key),
        server_optimizer_state=recipe.server_optimizer.init(variables["params"]),
        server_memory=jax.tree.map(copied, rule.server_memory(variables)),
        server_stage_state=stages.server_state(variables) if options.has_stages else None,
        **tables,
    )


def step(recipe: Recipe, state: State, data: PyTree, cohort: Cohort) -> tuple[State, RoundInfo]:
    """Runs one round. Its members start from the server's model, unless they are briefed."""
    cohort = without_samples(cohort, state.diverged)  # A diverged run may be scanned on.
    train = partial(train_cohort, recipe, state, data)
    if recipe.stages.forges:
        check_can_forge(recipe.rule, cohort)
        replies = train_with_forgers(train, recipe.stages, state, cohort)
    else:
        replies = train(cohort)
    return apply(recipe, state, replies)


def train_cohort(recipe: Recipe, state: State, data: PyTree, cohort: Cohort) -> Replies:
    """Trains each member, and gathers what they reply."""
    summed, outcomes = map_cohort(visit_client, recipe, state, data, cohort)
    has_trained = ~outcomes.diverged & (cohort.sizes > 0)
    return Replies(
        cohort=cohort,
        uploads=outcomes.sent if recipe.stages.stacks else summed.total.sent,
        finite=~outcomes.diverged,
        loss_sums=outcomes.loss_sum,
        loss_weights=outcomes.loss_weight,
        samples=count_samples(recipe.options, cohort.sizes, (cohort.briefing or Briefing()).steps),
        metrics=weighted_mean(summed.total.metrics, summed.weight),
        kept=outcomes.kept,
        keeps=dict.fromkeys(TABLES, has_trained),
        stage_state=state.server_stage_state,
    )


def apply(recipe: Recipe, state: State, replies: Replies) -> tuple[State, RoundInfo]:
    """Moves the server by the replies. If the round was not finite, it keeps the state instead."""
    cohort = replies.cohort
    weights = jnp.where(replies.finite, client_weight(recipe.options.aggregation, cohort.sizes), 0)
    aggregate, stage_state = recipe.stages.aggregate(state, replies, weights)
    tally = _tally(recipe, state, aggregate, weights)
    moved = _move_server(recipe, state, tally)

    good = ~state.diverged & _counts(recipe, replies, weights)
    good &= all_finite((moved["variables"], moved["tested_variables"], moved["server_memory"]))
    moved["server_stage_state"] = stage_state
    moves = good
    if cohort.briefing is not None and not recipe.options.privacy:
        moves &= (weights > 0).any()  # Where all jobs were lost, momentum must not carry it on.
    after = optax.tree.where(moves, moved, {name: getattr(state, name) for name in moved})
    for name, table in tables_of(state).items():
        wanted = good & replies.keeps[name]
        after[name] = write_rows(table, cohort, replies.kept[name], wanted)
    next_state = replace(state, **after, round=state.round + good, diverged=~good)
    return next_state, _report(recipe, state, replies, tally)


def _tally(recipe: Recipe, state: State, aggregate: Aggregate, weights: jax.Array) -> Tally:
    privacy = recipe.options.privacy  # The true number of replies would tell who came.
    return Tally(
        **aggregate._asdict(),
        replies=jnp.asarray(privacy.cohort) if privacy else (weights > 0).sum(),
        server=state.variables,
        server_memory=state.server_memory,
        round=state.round,
        key=derive(state.key, Purpose.RULE_SERVER, state.round),
        _rate=recipe.rate_at(state.round),
        _rate_factor=recipe.rate_factor_at(state.round),
    )


def _move_server(recipe: Recipe, state: State, tally: Tally) -> dict[str, PyTree]:
    """Returns the server's next variables, optimiser state and memory, by their fields."""
    combined = recipe.rule.combine(tally)
    if not (isinstance(combined, tuple | list) and len(combined) == 2):
        raise InputError("combine must return two things: the update, and the server's memory.")
    update, memory = combined
    check_like("combine's update", dict(update), state.variables)
    check_like("combine's memory", memory, state.server_memory)
    # The optimiser moves `params` alone: it could turn a variance negative.
    params = state.variables["params"]
    gradient = optax.tree.cast_like(optax.tree.scale(-1, update["params"]), params)
    change, optimizer_state = recipe.server_optimizer.update(
        gradient, state.server_optimizer_state, params
    )
    variables: PyTree = optax.apply_updates(state.variables, {**update, "params": change})
    variables = recipe.stages.with_positive_variances(variables, state.variables)
    tested = None
    if state.tested_variables is not None:
        tested = dict(recipe.rule.tested_model(tally, variables, memory))
        check_like("tested_model's result", tested, variables)
        tested = optax.tree.cast_like(tested, variables)
    return {
        "variables": variables,
        "tested_variables": tested,
        "server_optimizer_state": optimizer_state,
        "server_memory": memory,
    }


def _counts(recipe: Recipe, replies: Replies, weights: jax.Array) -> jax.Array:
    """Returns whether a round counts, given which of its clients were finite."""
    options = recipe.options
    anyone_left = (weights > 0).any()
    if options.privacy:  # To stop would tell of one client's data.
        return jnp.ones((), bool)
    if options.aggregator:
        return (replies.finite | recipe.stages.attacks(replies.cohort.ids)).all() | anyone_left
    return replies.finite.all() | (options.drop_diverged & anyone_left)


def _report(recipe: Recipe, state: State, replies: Replies, tally: Tally) -> RoundInfo:
    rule, finite = recipe.rule, replies.finite
    on_server = check_metrics("server_metrics", rule.server_metrics(tally), replies.metrics)
    travelling = recipe.fixed.sent(state.variables)
    up, down = recipe.sharing.uploaded(travelling), recipe.sharing.downloaded(travelling)
    further_up, further_down = rule.further_traffic(tally)
    losses = jnp.where(finite, replies.loss_sums / replies.loss_weights, jnp.nan)
    return RoundInfo(
        clients=replies.cohort.ids,
        client_diverged=~finite,
        train_loss=replies.loss_sums.sum(where=finite) / replies.loss_weights.sum(where=finite),
        samples=replies.samples.sum(),
        metrics=replies.metrics | on_server,
        senders=(replies.cohort.sizes > 0).sum(),
        upload_bytes=size_after(recipe.options.transform, up) + count_bytes(further_up),
        download_bytes=count_bytes((down, further_down)),
        stack_bytes=count_bytes(replies.uploads) if recipe.stages.stacks else 0,
        client_losses=None if replies.cohort.briefing is None else losses,
    )


def write_rows(table: PyTree, cohort: Cohort, values: PyTree, wanted: jax.Array) -> PyTree:
    """Returns the table with the `wanted` members' values in their rows."""

    def write(column: jax.Array, value: jax.Array) -> jax.Array:
        if cohort.has_own_rows:  # XLA can do this in the memory of `value`, which saves a copy.
            chosen = jnp.expand_dims(wanted, range(1, column.ndim))
            return jnp.where(chosen, value.astype(column.dtype), column)
        rows = jnp.where(wanted, cohort.state_rows, len(column))
        return column.at[rows].set(value, mode="drop")

    return jax.tree.map(write, table, values)
