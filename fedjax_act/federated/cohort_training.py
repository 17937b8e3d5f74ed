"""The clients' half of a round: each member of the cohort trains, and prepares its upload."""

import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp

from fedjax_act.data.clients import Cohort
from fedjax_act.errors import InputError
from fedjax_act.federated.aggregation import WeightedSum, client_weight
from fedjax_act.federated.briefing import Briefing
from fedjax_act.federated.constants import with_stand_ins
from fedjax_act.federated.constraints import constraint_handler
from fedjax_act.federated.freezing import Fixed
from fedjax_act.federated.keywords import Options
from fedjax_act.federated.local import LocalState, LocalTraining, Samples
from fedjax_act.federated.loss import Variables
from fedjax_act.federated.mapping import Client, Upload, choose_chunk, default_room, map_clients
from fedjax_act.federated.recipe import Recipe
from fedjax_act.federated.rule import Arrival, check_metrics, check_reply, overrides
from fedjax_act.federated.stages import Sent, flat, zero_unless
from fedjax_act.federated.state import State, tables_of
from fedjax_act.federated.visit import Visit
from fedjax_act.keys import Purpose, derive
from fedjax_act.nn.kernels.shared_scan import is_worth_sharing
from fedjax_act.trees import PyTree, all_finite, check_like, copied, take_rows

_IGNORES_THE_SERVER = (
    "This rule's clients train from what `personalize` gives, which has nothing of the server's "
    "model, and yet they upload the result. If their own model is a second one, as in Ditto, let "
    "`start_from` return visit.server. If they share nothing, let `uploaded_variables` return {}."
)


class Summed(NamedTuple):
    """The part of a client's result that is added up over the cohort."""

    sent: Sent | None  # None if uploads are stacked
    metrics: dict[str, jax.Array]


class Outcome(NamedTuple):
    """The part that is kept for each client. It is all zeros for a client without samples."""

    diverged: jax.Array
    loss_sum: jax.Array
    loss_weight: jax.Array
    kept: dict[str, PyTree]  # its rows of the state's tables
    sent: Sent | None  # None if uploads are summed


def map_cohort(
    work: Callable[[Recipe, State, Samples, Client], Upload],
    recipe: Recipe,
    state: State,
    data: PyTree,
    cohort: Cohort,
) -> tuple[WeightedSum, PyTree]:
    """Calls `work` for each member of the cohort. Returns their uploads' sum and stack."""
    _check_room(state, cohort)
    options, mesh = recipe.options, recipe.options.mesh
    room = default_room(min(options.batch_size, options.micro_batch_size or options.batch_size))
    devices = 1 if mesh is None else mesh.size
    chunk = choose_chunk(options.client_chunk, len(cohort.ids), room, devices)
    briefing = (cohort.briefing or Briefing()).for_chunks_of(chunk)
    own = briefing._replace(models=None)
    clients = Client(cohort.ids, cohort.state_rows, cohort.members.starts, cohort.sizes, own)

    def on_client(shared: tuple[Fixed, State, Samples, PyTree], client: Client) -> Upload:
        fixed, state, samples, models = shared
        client = client._replace(briefing=client.briefing._replace(models=models))
        return work(replace(recipe, fixed=fixed), state, samples, client)

    shared = (recipe.fixed, state, Samples(data, cohort.members), briefing.models)
    on_cores = mesh is None and is_worth_sharing(
        (state.variables, recipe.fixed.frozen), data, _most_samples(options, cohort)
    )
    return map_clients(on_client, shared, clients, chunk, mesh, cohort.padded, on_cores)


def visit_client(recipe: Recipe, state: State, samples: Samples, client: Client) -> Upload:
    """Trains one client, and takes its reply through the stages that act on a client."""
    options, stages = recipe.options, recipe.stages
    visit, local = _train(recipe, state, samples, client)
    reply = check_reply(recipe.rule.reply(visit, local.learner.variables), visit)
    sent = Sent(recipe.sharing.uploaded(reply.update), reply.extra)
    sent = stages.attacked(sent, state, client.id)
    finite = all_finite((sent, reply.client_memory, local.loss_sum))
    transform_state = None
    if options.transform and not stages.forges:  # Else it follows the forgery.
        transform_state = take_rows(state.client_transform_state, client.row)
        update, transform_state = stages.transformed(sent.update, transform_state, state, client.id)
        sent = sent._replace(update=update)
        finite &= all_finite(update)
    if client.briefing.versions is not None or overrides(recipe.rule, "on_arrival"):
        sent = sent._replace(update=_on_arrival(recipe, state, visit, sent.update))
    # A client without samples counts for nothing, so a rule may divide by its steps.
    finite |= client.size == 0
    weight = jnp.where(finite, client_weight(options.aggregation, client.size), 0)
    sent, metrics = stages.clipped(sent)
    metrics |= check_metrics("reply", reply.metrics or {}, metrics)
    kept = {
        "client_optimizer_state": local.learner.optimizer_state if options.keep_momentum else None,
        "client_memory": reply.client_memory,
        "client_transform_state": transform_state,
    }
    outcome = Outcome(~finite, local.loss_sum, local.loss_weight, kept, None)
    if not stages.stacks:
        return Upload(weight, Summed(sent, metrics), outcome)
    sent = zero_unless(weight > 0, sent)
    row = sent._replace(update=flat(sent.update))
    return Upload(weight, Summed(None, metrics), outcome._replace(sent=row))


def client_models(recipe: Recipe, state: State, data: PyTree, cohort: Cohort) -> Variables:
    """Returns the members' trained variables, stacked."""

    def trained(recipe: Recipe, state: State, samples: Samples, client: Client) -> Variables:
        _, local = _train(recipe, state, samples, client)
        return local.learner.variables

    return _stack(trained, recipe, state, data, cohort)


def adapted_models(recipe: Recipe, state: State, data: PyTree, cohort: Cohort) -> Variables:
    """Returns the models with which the members are tested, stacked."""

    def adapted(recipe: Recipe, state: State, samples: Samples, client: Client) -> Variables:
        visit = _first_visit(recipe, state, samples, client)
        variables = dict(recipe.rule.adapt(visit))
        check_like("adapt's result", variables, visit.own)
        if epochs := recipe.options.fine_tune_epochs:
            trainer = replace(visit._trainer, reason_not_to_fit=None)
            return replace(visit, _trainer=trainer).fit(variables, epochs=epochs)
        return variables

    return _stack(adapted, recipe, _in_last_round(state), data, cohort)


def newcomers_memory(recipe: Recipe, state: State, data: PyTree, cohort: Cohort) -> PyTree:
    """Returns what the members would keep after one round, had they only now come, stacked."""

    def kept(recipe: Recipe, state: State, samples: Samples, client: Client) -> PyTree:
        first = jax.tree.map(lambda leaf: copied(leaf)[None], first_memory(recipe, state.variables))
        alone = replace(state, client_memory=first)
        visit, local = _train(recipe, alone, samples, client._replace(row=jnp.zeros((), int)))
        return check_reply(recipe.rule.reply(visit, local.learner.variables), visit).client_memory

    afresh = replace(recipe, options=replace(recipe.options, keep_momentum=False))
    return _stack(kept, afresh, _in_last_round(state), data, cohort)


def first_memory(recipe: Recipe, variables: Variables) -> PyTree:
    """Returns what a client keeps before it has trained."""
    if overrides(recipe.rule, "personalize"):
        variables = with_stand_ins(variables)
    return recipe.rule.client_memory(variables)


def _stack(
    compute: Callable[[Recipe, State, Samples, Client], PyTree],
    recipe: Recipe,
    state: State,
    data: PyTree,
    cohort: Cohort,
) -> PyTree:
    def work(recipe: Recipe, state: State, samples: Samples, client: Client) -> Upload:
        result = compute(recipe, state, samples, client)
        return Upload(weight=jnp.zeros(()), summed=None, stacked=result)

    _, stacked = map_cohort(work, recipe, state, data, cohort)
    return stacked


def _in_last_round(state: State) -> State:
    """Sets the round back by one. After a run's last round, its schedule may be at 0."""
    return replace(state, round=jnp.maximum(state.round - 1, 0))


def _at_start(state: State, briefing: Briefing) -> State:
    """Returns the state with the server's part as it was when one member started."""
    if briefing.versions is None:
        return state
    return replace(state, round=briefing.versions, **briefing.own_model()._asdict())


def _on_arrival(recipe: Recipe, state: State, visit: Visit, update: Variables) -> Variables:
    """Returns what the rule makes of one upload on the server."""
    start, server = map(recipe.sharing.uploaded, (visit.server, state.variables))
    arrival = Arrival(client=visit.client, staleness=visit.staleness, start=start, server=server)
    result = dict(recipe.rule.on_arrival(arrival, update))
    check_like("on_arrival's result", result, update)
    return result


def _first_visit(recipe: Recipe, state: State, samples: Samples, client: Client) -> Visit:
    """Returns what the client knows before it trains."""
    options, rule = recipe.options, recipe.rule
    now, state = state.round, _at_start(state, client.briefing)
    memory = take_rows(state.client_memory, client.row)
    own = rule.personalize(state.variables, memory)
    training = LocalTraining(
        loss=recipe.fixed.around(recipe.loss),
        rule=rule,
        optimizer=recipe.optimizer_at(state.round),
        constraints=constraint_handler(options.constraints, own),
        options=options,
        samples=samples,
        client=client,
        key=state.key,
        round=state.round,
        spoil=recipe.stages.batch_attack(client.id),
        reason_not_to_fit=_IGNORES_THE_SERVER if _ignores_server(recipe, own, memory) else None,
        most_steps=client.briefing.steps,
    )
    return Visit(
        own=own,
        start=own,
        server=state.variables,
        server_memory=rule.broadcast(state.server_memory),
        client_memory=memory,
        round=state.round,
        staleness=now - state.round,
        steps=training.steps,
        client=client.id,
        size=client.size,
        key=derive(state.key, Purpose.RULE_CLIENT, state.round, client.id),
        _rate=recipe.rate_at(state.round),
        _trainer=training,
        _variables=own,
    )


def _train(
    recipe: Recipe, state: State, samples: Samples, client: Client
) -> tuple[Visit, LocalState]:
    """Runs the round's own training. The visit that comes back is the one for the reply."""
    rule = recipe.rule
    visit = _first_visit(recipe, state, samples, client)
    if visit._trainer.reason_not_to_fit:  # Without a `fit`, it may mean to train clients apart.
        warnings.warn(_IGNORES_THE_SERVER, stacklevel=1)
    start = rule.start_from(visit)
    check_like("start_from's result", start, visit.own)
    training = replace(visit._trainer, trainable=rule.trainable(state.variables))
    visit = replace(visit, start=start, _trainer=training, _variables=start)
    visit = replace(visit, prepared=rule.before_training(visit))
    learner = training.learner(start)
    if recipe.options.keep_momentum:
        kept = take_rows(state.client_optimizer_state, client.row)
        learner = learner._replace(optimizer_state=kept)
    local = training.train(visit, learner)
    if overrides(rule, "each_step"):
        visit = replace(visit, prepared=local.prepared)
    key = jax.random.fold_in(visit.key, 0)
    return replace(visit, key=key, _variables=local.learner.variables), local


def _ignores_server(recipe: Recipe, own: Variables, memory: PyTree) -> bool:
    """Returns whether all that a client trains and uploads would start from its memory alone."""
    if overrides(recipe.rule, "start_from"):
        return False
    uploaded = jax.tree.leaves(recipe.sharing.uploaded(own)["params"])
    remembered = set(map(id, jax.tree.leaves(memory)))
    return bool(uploaded) and remembered.issuperset(map(id, uploaded))


def _most_samples(options: Options, cohort: Cohort) -> int:
    """Returns a bound on the samples in all of a round's steps, which follows from shapes alone."""
    capacity = cohort.members.capacity
    if options.local_steps is None:
        return len(cohort.ids) * options.epochs * capacity
    return len(cohort.ids) * options.local_steps * min(options.batch_size, capacity)


def _check_room(state: State, cohort: Cohort) -> None:
    """Refuses tables that are too short. JAX would read their last row, and write nothing."""
    needed = cohort.state_row_count
    for column in jax.tree.leaves(tables_of(state)):
        if len(column) < needed:
            raise InputError(
                f"The state has room for {len(column)} clients, but the cohort is drawn from "
                f"{needed}. Give init clients={needed}."
            )
