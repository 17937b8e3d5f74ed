"""The round that algorithms share: broadcast, local training, the mean, the server's step."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from fedjax_act.data.clients import Cohort, changed
from fedjax_act.data.tables import packed
from fedjax_act.errors import InputError, check_whole
from fedjax_act.federated.aggregation import (
    WeightedSum,
    client_weight,
    weighted_mean,
)
from fedjax_act.federated.algorithm import TABLES, RoundInfo, State, tables_of
from fedjax_act.federated.freezing import Fixed
from fedjax_act.federated.local import (
    LocalState,
    LocalTraining,
    Samples,
    count_samples,
    count_steps,
)
from fedjax_act.federated.loss import Loss, Variables
from fedjax_act.federated.mapping import Client, Upload, choose_chunk, default_room, map_clients
from fedjax_act.federated.optimizers import check_optimizer
from fedjax_act.federated.options import ClientOptimizer, Options, Rate
from fedjax_act.federated.rule import Reply, Rule, Tally, Visit, overrides
from fedjax_act.federated.stages import Aggregate, Sent, Stages, flat, zero_unless
from fedjax_act.federated.transforms.transform import size_after
from fedjax_act.keys import Purpose, derive
from fedjax_act.trees import (
    PyTree,
    all_finite,
    check_like,
    copied,
    count_bytes,
    take_rows,
)


class _Outcome(NamedTuple):
    """One client's. All zeros are those of a client without samples."""

    diverged: jax.Array
    loss_sum: jax.Array
    kept: dict[str, PyTree]  # its rows of the state's tables
    sent: Sent | None  # if uploads are stacked


@dataclass(frozen=True, eq=False)
class Rounds:
    """An algorithm's functions, on a state that holds only the variables that train."""

    rule: Rule
    loss: Loss
    optimizer: ClientOptimizer
    rate: Rate | None
    rate_factor: Callable[[jax.Array], ArrayLike] | None
    options: Options
    fixed: Fixed = field(default_factory=Fixed)

    def init(self, key: jax.Array, variables: Variables, *, clients: int | None = None) -> State:
        round, momentum, stages = jnp.zeros((), jnp.int32), None, self._stages
        if self.options.keep_momentum:
            momentum = self.optimizer_at(round).init(variables["params"])
        tables = momentum, self.rule.client_memory(variables), stages.client_state(variables)
        if self.options.keep_momentum or tables[1] is not None or jax.tree.leaves(tables):
            rows = check_whole("Where clients keep momentum or memory, init's clients", clients)
            tables = jax.tree.map(lambda leaf: jnp.repeat(copied(leaf)[None], rows, axis=0), tables)
        return State(
            variables=variables,
            tested_variables=variables if overrides(self.rule, "tested_model") else None,
            round=round,
            diverged=jnp.zeros((), bool),
            key=jnp.copy(key),
            server_optimizer_state=self._server_optimizer.init(variables["params"]),
            server_memory=jax.tree.map(copied, self.rule.server_memory(variables)),
            server_stage_state=stages.server_state(variables) if self.options.has_stages else None,
            **dict(zip(TABLES, tables, strict=True)),
        )

    def step(self, state: State, data: PyTree, cohort: Cohort) -> tuple[State, RoundInfo]:
        # A diverged run that is scanned on trains nobody.
        cohort = changed(cohort, sizes=jnp.where(state.diverged, 0, cohort.sizes))
        options, stages = self.options, self._stages
        attacks, present = stages.attacks(cohort.ids), cohort.sizes > 0
        training = changed(cohort, sizes=jnp.where(attacks & stages.forges, 0, cohort.sizes))
        skip_idle = cohort.padded or stages.forges
        summed, outcomes = self._map(Rounds._upload, state, data, training, skip_idle)
        uploads, finite, kept = outcomes.sent or summed.total[0], ~outcomes.diverged, outcomes.kept
        written = dict.fromkeys(TABLES, jnp.logical_and(finite, training.sizes > 0))
        memory = None
        if stages.forges:
            own = take_rows(state.client_transform_state, cohort.rows)
            uploads, own, memory, sound = stages.forged(
                uploads, own, state, cohort.ids, finite & present
            )
            finite &= sound
            kept, written["client_transform_state"] = (
                kept | {"client_transform_state": own},
                finite & present,
            )
        weights = jnp.where(finite, client_weight(options.aggregation, cohort.sizes), 0)
        aggregate, stage_state = stages.aggregate(state, cohort, uploads, weights)
        tally = self._tally(state, aggregate, weights)
        moved = self._serve(state, tally)
        moved["server_stage_state"] = (
            stage_state | {"attack": memory} if stages.forges else stage_state
        )
        metrics = weighted_mean(summed.total[1], summed.weight)
        metrics |= _checked_metrics("server_metrics", self.rule.server_metrics(tally), metrics)

        good = ~state.diverged & self._goes_on(finite, attacks, weights)
        good &= all_finite(
            [moved[name] for name in ("variables", "tested_variables", "server_memory")]
        )
        moved = optax.tree.where(good, moved, {name: getattr(state, name) for name in moved})
        for name, table in tables_of(state).items():
            moved[name] = _write_rows(table, cohort.rows, kept[name], good & written[name])
        seen, extra = count_samples(options, training.sizes), count_bytes(aggregate.extra)
        travelling = self.fixed.sent(state.variables)
        info = RoundInfo(
            clients=cohort.ids,
            client_diverged=~finite,
            train_loss=outcomes.loss_sum.sum(where=finite) / seen.sum(where=finite),
            samples=seen.sum(),
            metrics=metrics,
            senders=present.sum(),
            upload_bytes=size_after(options.transform, travelling) + extra,
            download_bytes=count_bytes((travelling, self.rule.broadcast(state.server_memory))),
            stack_bytes=count_bytes(outcomes.sent),
        )
        return replace(state, **moved, round=state.round + good, diverged=~good), info

    def client_models(self, state: State, data: PyTree, cohort: Cohort) -> Variables:
        def upload(rounds: Rounds, state: State, samples: Samples, client: Client) -> Upload:
            variables = rounds._train(state, samples, client)[1].variables
            return Upload(weight=jnp.zeros(()), summed=None, stacked=variables)

        return self._map(upload, state, data, cohort)[1]

    def personal(self, state: State, client: ArrayLike) -> Variables:
        return self.rule.personalize(state.variables, take_rows(state.client_memory, client))

    def _map(
        self,
        work: Callable[["Rounds", State, Samples, Client], Upload],
        state: State,
        data: PyTree,
        cohort: Cohort,
        skip_idle: bool = False,
    ) -> tuple[WeightedSum, PyTree]:
        _check_tables(state, cohort)
        options, mesh = self.options, self.options.mesh
        images = min(options.batch_size, options.micro_batch_size or options.batch_size)
        devices = 1 if mesh is None else mesh.size
        chunk = choose_chunk(options.client_chunk, len(cohort.ids), default_room(images), devices)
        samples = Samples(data, packed(cohort.table), cohort.hint.mean_size)
        clients = Client(cohort.ids, cohort.rows, samples.table.starts, cohort.sizes)

        def on_client(shared: tuple[Fixed, State, Samples], client: Client) -> Upload:
            return work(replace(self, fixed=shared[0]), *shared[1:], client)

        return map_clients(on_client, (self.fixed, state, samples), clients, chunk, mesh, skip_idle)

    def _goes_on(self, finite: jax.Array, attacks: jax.Array, weights: jax.Array) -> jax.Array:
        """Whether a round counts, given which of its clients were finite."""
        if self.options.privacy:  # To stop would tell of one client's data.
            return jnp.ones((), bool)
        if self.options.aggregator:
            return (finite | attacks).all() | (weights > 0).any()
        return finite.all() | (self.options.drop_diverged & (weights > 0).any())

    @property
    def _stages(self) -> Stages:
        return Stages(self.options, self.fixed)

    @property
    def _server_optimizer(self) -> optax.GradientTransformation:
        return self.options.server_optimizer or optax.sgd(1.0)

    def optimizer_at(self, round: jax.Array) -> optax.GradientTransformation:
        if isinstance(self.optimizer, optax.GradientTransformation):
            return self.optimizer
        return check_optimizer(self.optimizer(round))

    def _rate_at(self, round: jax.Array) -> jax.Array | None:
        if self.rate is None:
            return None
        return jnp.asarray(self.rate(round) if callable(self.rate) else self.rate)

    def _rate_factor_at(self, round: jax.Array) -> jax.Array | None:
        if self.rate_factor is not None:
            return jnp.asarray(self.rate_factor(round))
        if self.rate is None:  # A function of the round may hide any schedule.
            return None if callable(self.optimizer) else jnp.ones(())
        now, first = self._rate_at(round), self._rate_at(jnp.zeros_like(round))
        assert now is not None and first is not None
        return jnp.where(first > 0, now / first, 1)

    def _train(self, state: State, samples: Samples, client: Client) -> tuple[Visit, LocalState]:
        options, optimizer = self.options, self.optimizer_at(state.round)
        visit = Visit(
            start=self.personal(state, client.row),
            server=state.variables,
            server_memory=self.rule.broadcast(state.server_memory),
            client_memory=take_rows(state.client_memory, client.row),
            round=state.round,
            steps=count_steps(options, client.size),
            client=client.id,
            size=client.size,
            key=derive(state.key, Purpose.RULE_CLIENT, state.round, client.id),
            _rate=self._rate_at(state.round),
        )
        momentum = (
            take_rows(state.client_optimizer_state, client.row)
            if options.keep_momentum
            else optimizer.init(visit.start["params"])
        )
        training = LocalTraining(
            loss=self.fixed.around(self.loss),
            rule=self.rule,
            optimizer=optimizer,
            options=options,
            samples=samples,
            client=client,
            key=state.key,
            round=state.round,
            attacks=self._stages.attacks(client.id),
        )
        return training.train(visit, momentum)

    def _upload(self, state: State, samples: Samples, client: Client) -> Upload:
        visit, local = self._train(state, samples, client)
        reply = _checked_reply(self.rule.reply(visit, local.variables), visit)
        stages = self._stages
        sent = stages.attacked(Sent(reply.update, reply.extra), state, client.id)
        own, checked = None, (sent, reply.client_memory, local.loss_sum)
        if self.options.transform and not stages.forges:  # Else it follows the forgery.
            own = take_rows(state.client_transform_state, client.row)
            update, own = stages.transformed(sent.update, own, state, client.id)
            sent, checked = sent._replace(update=update), (checked, update)
        # A client without samples counts for nothing, so a rule may divide by its steps.
        finite = all_finite(checked) | (client.size == 0)
        weight = jnp.where(finite, client_weight(self.options.aggregation, client.size), 0)
        sent, metrics = stages.clipped(sent)
        metrics |= _checked_metrics("reply", reply.metrics or {}, metrics)
        momentum = local.optimizer_state if self.options.keep_momentum else None
        kept = dict(zip(TABLES, (momentum, reply.client_memory, own), strict=True))
        stacked = None
        if stages.stacks:
            sent = zero_unless(weight > 0, sent)
            stacked = sent._replace(update=flat(sent.update))
        return Upload(
            weight=weight,
            summed=(None if stages.stacks else sent, metrics),
            stacked=_Outcome(~finite, local.loss_sum, kept, stacked),
        )

    def _tally(self, state: State, aggregate: Aggregate, weights: jax.Array) -> Tally:
        privacy = self.options.privacy  # The true number of replies would tell who came.
        return Tally(
            **aggregate._asdict(),
            replies=jnp.asarray(privacy.cohort) if privacy else (weights > 0).sum(),
            server=state.variables,
            server_memory=state.server_memory,
            round=state.round,
            key=derive(state.key, Purpose.RULE_SERVER, state.round),
            _rate=self._rate_at(state.round),
            _rate_factor=self._rate_factor_at(state.round),
        )

    def _serve(self, state: State, tally: Tally) -> dict[str, PyTree]:
        """The server's next variables, optimiser state and memory, by their fields."""
        combined = self.rule.combine(tally)
        if not (isinstance(combined, tuple | list) and len(combined) == 2):
            raise InputError("combine must return two things: the update, and the server's memory.")
        update, memory = combined
        check_like("combine's update", dict(update), state.variables)
        check_like("combine's memory", memory, state.server_memory)
        # The optimiser moves `params` alone: it could turn a variance negative.
        params = state.variables["params"]
        gradient = optax.tree.cast_like(optax.tree.scale(-1, update["params"]), params)
        step, server = self._server_optimizer.update(gradient, state.server_optimizer_state, params)
        variables: PyTree = optax.apply_updates(state.variables, {**update, "params": step})
        variables, tested = self._stages.with_positive_variances(variables, state.variables), None
        if state.tested_variables is not None:
            tested = dict(self.rule.tested_model(tally, variables, memory))
            check_like("tested_model's result", tested, variables)
            tested = optax.tree.cast_like(tested, variables)
        return {
            "variables": variables,
            "tested_variables": tested,
            "server_optimizer_state": server,
            "server_memory": memory,
        }


def _checked_reply(reply: Reply, visit: Visit) -> Reply:
    if not isinstance(reply, Reply):
        raise InputError(f"reply must return a Reply, not a {type(reply).__name__}.")
    check_like("reply's client_memory", reply.client_memory, visit.client_memory)
    for new, old in zip(
        *map(jax.tree.leaves, (reply.client_memory, visit.client_memory)), strict=True
    ):
        if jnp.issubdtype(jnp.result_type(new), jnp.floating) > jnp.issubdtype(
            old.dtype, jnp.floating
        ):
            raise InputError("client_memory starts as integers, and gets floats. Start it at 0.0.")
    return reply


def _checked_metrics(method: str, metrics: Any, taken: Collection[str]) -> dict[str, jax.Array]:
    if not isinstance(metrics, Mapping):
        raise InputError(f"{method}'s metrics must be a dict of numbers, by name.")
    for name, value in metrics.items():
        if not isinstance(name, str) or jnp.shape(value) != ():
            raise InputError(f"{method}'s metric {name!r} must be one number, named by a string.")
        if name in taken:
            raise InputError(f"the clients and the server both log {name!r}. Rename one.")
    return {name: jnp.asarray(value, jnp.float32) for name, value in metrics.items()}


def _check_tables(state: State, cohort: Cohort) -> None:
    """Beyond a table's end, JAX would read the last client's row and write nothing."""
    for column in jax.tree.leaves(tables_of(state)):
        if len(column) < cohort.row_count:
            raise InputError(
                f"The state has room for {len(column)} clients, but the cohort is drawn from "
                f"{cohort.row_count}. Give init clients={cohort.row_count}."
            )


def _write_rows(table: PyTree, rows: jax.Array, values: PyTree, wanted: jax.Array) -> PyTree:
    def write(column: jax.Array, value: jax.Array) -> jax.Array:
        return column.at[jnp.where(wanted, rows, len(column))].set(value, mode="drop")

    return jax.tree.map(write, table, values)
