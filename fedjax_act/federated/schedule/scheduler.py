"""Running an algorithm's rounds by a schedule: the due jobs train, and the next are planned."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from fedjax_act.data.clients import Clients, Cohort, cohort_of, with_own_rows
from fedjax_act.federated.briefing import Briefing, Model
from fedjax_act.federated.sampling import PoissonSampler, poisson_room
from fedjax_act.federated.schedule import asynchronous, synchronous
from fedjax_act.federated.schedule.clock import to_seconds
from fedjax_act.federated.schedule.jobs import Dispatcher, Schedule
from fedjax_act.federated.schedule.terms import Terms
from fedjax_act.federated.selection import NOBODY, Request, Selection
from fedjax_act.federated.state import Algorithm, RoundInfo, State, Timeline, tables_of
from fedjax_act.trees import PyTree


class PastModels(NamedTuple):
    """The models from which running jobs have started."""

    versions: Any  # the number of rounds done by each, [models]
    models: Model | list[Model]  # stacked, or in a list


@dataclass(frozen=True, kw_only=True)
class Scheduler:
    """Decides who works in each round of an algorithm, and for how long.

    Attributes:
        algorithm: It trains the due jobs, and applies their replies.
        terms: The selection, the timing, and what loses a job.
        sizes: Each client's number of samples.
        seen: The rising ids of all but the unseen clients.
        size: The cohort's size or, with a `concurrency`, the replies that end a round.
        concurrency: The number of clients at work, or None for synchronous rounds.
        unsent_bytes: What the next round's uploads and downloads lack of those that are counted.
    """

    algorithm: Algorithm
    terms: Terms
    sizes: jax.Array
    seen: jax.Array
    size: int
    concurrency: int | None = None
    unsent_bytes: tuple[ArrayLike, ArrayLike] = (0, 0)

    @property
    def is_private(self) -> bool:
        return self.algorithm._recipe.options.privacy is not None

    def start(self, state: State, data: PyTree, clients: Clients) -> State:
        """Returns the state with its first round planned, and its model as the only past one."""
        places = poisson_room(len(self.seen), self.size) if self.is_private else self.size
        dispatcher = self._dispatcher(state, self._shapes_of_report(state, data, clients, places))
        schedule = self._plan(dispatcher, dispatcher.blank_schedule(places, self.concurrency))
        if self.concurrency is None:
            return replace(state, schedule=schedule)
        only = jax.tree.map(lambda leaf: jnp.asarray(leaf)[None], (state.round, model_of(state)))
        return replace(state, schedule=schedule, past_models=PastModels(*only))

    def cohort(self, state: State, clients: Clients) -> Cohort:
        """Returns the clients whose replies are due."""
        padded = self.terms.may_lose_jobs or self.is_private
        return cohort_of(clients, state.schedule.due.repliers, padded=padded)

    def step(self, state: State, data: PyTree, cohort: Cohort) -> tuple[State, RoundInfo]:
        """Runs the round that is due, on its `cohort`, and plans the next.

        `state.past_models` must have each due job's model, and is left as it is.
        """
        before, due = state.schedule, state.schedule.due
        briefing = Briefing(steps=due.steps if self.terms.late == "partial" else None)
        if self.concurrency is not None:
            rows = jnp.argmax(due.versions[:, None] == state.past_models.versions[None], axis=1)
            briefing = briefing._replace(
                versions=jnp.where(due.exist, due.versions, state.round),
                model_rows=rows,
                models=state.past_models.models,
            )
        is_faulty = before.faults.exist | before.clock.has_run_out
        # The algorithm hands its whole state to each device, and needs neither of these two.
        bare = replace(state, schedule=None, past_models=None, diverged=state.diverged | is_faulty)
        after, info = self.algorithm.step(bare, data, replace(cohort, briefing=briefing))

        dispatcher = self._dispatcher(after, info)
        assert info.client_losses is not None
        planned = self._plan(dispatcher, dispatcher.learn(before, due, info.client_losses))
        schedule = optax.tree.where(after.diverged, before, planned)
        timeline = Timeline(
            _clock=before.clock,
            started=before.started,
            lost=before.lost,
            partial=due.is_partial.sum(),
            staleness=jnp.where(due.replies, state.round - due.versions, 0),
            seconds=to_seconds(due.whole_ticks),
            _faults=before.faults,
        )
        after = replace(after, schedule=schedule, past_models=state.past_models)
        return after, replace(info, timeline=timeline)

    def _plan(self, dispatcher: Dispatcher, schedule: Schedule) -> Schedule:
        driver = synchronous if self.concurrency is None else asynchronous
        schedule = schedule._replace(started=jnp.zeros_like(schedule.started))
        return driver.plan_round(dispatcher, schedule)

    def _dispatcher(self, state: State, info: RoundInfo | None) -> Dispatcher:
        recipe, terms = self.algorithm._recipe, self.terms
        if self.is_private:
            terms = replace(terms, selection=_Poisson(self.size))
        sent = (0, 0) if info is None else (info.upload_bytes, info.download_bytes)
        bytes_up, bytes_down = (
            jnp.float32(size) - unsent for size, unsent in zip(sent, self.unsent_bytes, strict=True)
        )
        return Dispatcher(
            terms=terms,
            options=recipe.options,
            rule=recipe.rule,
            sizes=jnp.asarray(self.sizes),
            seen=jnp.asarray(self.seen),
            key=state.key,
            round=state.round,
            bytes_up=bytes_up,
            bytes_down=bytes_down,
        )

    def _shapes_of_report(
        self, state: State, data: PyTree, clients: Clients, places: int
    ) -> RoundInfo | None:
        """Traces a round to learn its traffic, which a rule's reply decides."""
        if self.terms.timing is None:
            return None

        def report(state: State, data: PyTree) -> RoundInfo:
            cohort = with_own_rows(cohort_of(clients, jnp.zeros(places, jnp.int32)))
            tables = jax.tree.map(lambda rows: rows[:1].repeat(places, 0), tables_of(state))
            return self.algorithm.step(replace(state, **tables), data, cohort)[1]

        shapes = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), data)
        return jax.eval_shape(report, state, shapes)


def model_of(state: State) -> Model:
    return Model(state.variables, state.server_memory)


@dataclass(frozen=True)
class _Poisson(Selection):
    """The cohorts for which privacy's account holds."""

    size: int

    def draw(self, state: PyTree, request: Request) -> jax.Array:
        places = PoissonSampler(len(request._seen), self.size).draw_with(request.key)
        return jnp.where(places == NOBODY, NOBODY, request._seen[places])
