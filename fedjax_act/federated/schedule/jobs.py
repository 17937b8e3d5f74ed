"""Starting jobs: who gets one, how long it takes, and whether its reply will count."""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from fedjax_act.errors import InputError
from fedjax_act.federated.keywords import Options
from fedjax_act.federated.local import count_samples, count_steps
from fedjax_act.federated.rule import Rule
from fedjax_act.federated.schedule.clock import MOST_SECONDS, NEVER, Clock, to_seconds, to_ticks
from fedjax_act.federated.schedule.terms import Terms, checked_draw, checked_state
from fedjax_act.federated.schedule.timing import Job, JobTime
from fedjax_act.federated.selection import NOBODY, Feedback, Population, Request
from fedjax_act.keys import Purpose, derive
from fedjax_act.trees import PyTree, copied

NO_VERSION = -1


class Jobs(NamedTuple):
    """Some jobs, with an array of [jobs] for each field. A job's fate is known when it starts."""

    clients: jax.Array  # NOBODY for a place without a job
    versions: jax.Array  # the number of rounds done at its start, or NO_VERSION
    steps: jax.Array  # those that its client will have finished
    ticks: jax.Array  # from now until its reply comes, or until the server gives it up
    whole_ticks: jax.Array  # how long all of it would take
    replies: jax.Array
    is_partial: jax.Array

    @classmethod
    def none(cls, places: int) -> "Jobs":
        zeros, no = jnp.zeros(places, jnp.int32), jnp.zeros(places, bool)
        return cls(zeros + NOBODY, zeros + NO_VERSION, zeros, zeros, zeros, no, no)

    @property
    def exist(self) -> jax.Array:
        return self.clients != NOBODY

    @property
    def repliers(self) -> jax.Array:
        """The clients, with NOBODY in the place of each one whose job is lost."""
        return jnp.where(self.replies, self.clients, NOBODY)

    def only(self, wanted: jax.Array) -> "Jobs":
        """Returns the jobs with an empty place for each one that is not wanted."""
        return optax.tree.where(wanted, self, Jobs.none(len(self.clients)))


class Faults(NamedTuple):
    """Whether a user's function has given what it must not. Compiled code cannot raise that."""

    of_timing: jax.Array  # a client whose job got an impossible time, or NOBODY
    of_selection: jax.Array

    @property
    def exist(self) -> jax.Array:
        return (self.of_timing != NOBODY) | self.of_selection

    def check(self) -> None:
        if (client := self.of_timing.max()) != NOBODY:
            raise InputError(
                f"--timing gave client {client} a download, a training or an upload that does not "
                f"last from 0 to {MOST_SECONDS:,} seconds. A longer one needs a --deadline."
            )
        if self.of_selection.any():
            raise InputError(
                "--selection chose a client twice, or one that is not eligible. Choose through "
                "request.top or request.sample, which take care of that."
            )


class Schedule(NamedTuple):
    """The state of the server's dealings with its clients. It is always planned a round ahead."""

    due: Jobs  # those that end in the next round, with the ones that reply first
    at_work: Jobs | None  # those that will still be running then, or None if rounds are synchronous
    clock: Clock  # the time at which that round ends
    started: jax.Array  # the number of jobs that start in it
    lost: jax.Array  # the number that end in it without a reply
    selection: PyTree
    faults: Faults


@dataclass(frozen=True, kw_only=True)
class Dispatcher:
    """Hands out the jobs of one round.

    Attributes:
        terms: The selection, the timing, and what loses a job.
        options: Those of the clients' training.
        rule: It says how much a job computes.
        sizes: Each client's number of samples.
        seen: The rising ids of all but the unseen clients.
        key: The state's.
        round: The number of rounds done.
        bytes_down: The size of a job's download.
        bytes_up: The size of its upload.
    """

    terms: Terms
    options: Options
    rule: Rule
    sizes: jax.Array
    seen: jax.Array
    key: jax.Array
    round: jax.Array
    bytes_down: jax.Array
    bytes_up: jax.Array

    def blank_schedule(self, replies: int, concurrency: int | None) -> Schedule:
        """Returns the schedule before any job."""
        self.terms.check_covers(len(self.sizes))
        clock, zero, no = Clock.at_start(), jnp.zeros((), jnp.int32), jnp.zeros((), bool)
        ids, samples = jnp.arange(len(self.sizes)), count_samples(self.options, self.sizes)
        # No job has the attempt -1, so a selection learns nothing of a job's own luck.
        seconds = to_seconds(to_ticks(self._seconds(ids, clock, attempt=zero - 1)).sum(0))
        population = Population(sizes=self.sizes, samples=samples, seconds=seconds)
        return Schedule(
            due=Jobs.none(replies),
            at_work=None if concurrency is None else Jobs.none(concurrency),
            clock=clock,
            started=zero,
            lost=zero,
            selection=jax.tree.map(copied, self.terms.selection.init(population)),
            faults=Faults(of_timing=zero + NOBODY, of_selection=no),
        )

    def request(self, schedule: Schedule, count: int, attempt: jax.Array | None = None) -> Request:
        """Returns a call for clients. Only the round's first call has no `attempt`."""
        busy = jnp.zeros(0, jnp.int32)
        if schedule.at_work is not None:
            busy = jnp.concatenate([schedule.at_work.clients, schedule.due.clients])
        counters = () if attempt is None else (attempt,)
        return Request(
            count=count,
            sizes=self.sizes,
            key=derive(self.key, Purpose.COHORT, self.round, *counters),
            round=self.round,
            clock=schedule.clock.seconds,
            _seen=self.seen,
            _can_work=lambda ids: (self.sizes[ids] > 0) & (self._stay(ids, schedule.clock) > 0),
            _busy=busy,
        )

    def draw(self, schedule: Schedule, request: Request) -> tuple[Schedule, jax.Array]:
        """Asks the selection. The ids come in rising order, followed by any NOBODY."""
        ids = self.terms.selection.draw(schedule.selection, request)
        ids = checked_draw(jnp.asarray(ids), request.count)
        ids = ids[jnp.lexsort((ids, ids == NOBODY))]
        exists = (ids >= 0) & (ids < len(self.sizes))
        is_repeat = jnp.append(False, ids[1:] == ids[:-1])
        is_sound = exists & ~is_repeat & (request.are_eligible(ids) | (self.sizes[ids] == 0))
        is_wrong = schedule.faults.of_selection | (~is_sound & (ids != NOBODY)).any()
        faults = schedule.faults._replace(of_selection=is_wrong)
        return schedule._replace(faults=faults), jnp.where(is_sound, ids, NOBODY)

    def start(
        self, schedule: Schedule, ids: jax.Array, attempt: ArrayLike = 0
    ) -> tuple[Schedule, Jobs]:
        """Starts a job on each of these clients. One without samples replies at once."""
        terms, sizes = self.terms, jnp.where(ids == NOBODY, 0, self.sizes[ids])
        works = sizes > 0
        steps = count_steps(self.options, sizes)
        seconds = self._seconds(ids, schedule.clock, attempt)
        download, training, upload = to_ticks(seconds)
        whole_ticks = jnp.where(works, jnp.maximum(download + training + upload, 1), 0)
        deadline = NEVER if terms.deadline is None else jnp.maximum(to_ticks(terms.deadline), 1)
        is_late = whole_ticks > deadline
        if terms.late == "partial":
            in_time = self._steps_within(deadline - download - upload, training, sizes)
            steps = jnp.where(is_late, in_time, steps)
        else:
            steps = jnp.where(is_late, 0, steps)
        ticks = jnp.minimum(whole_ticks, deadline)
        has_left = self._stay(ids, schedule.clock) < ticks
        is_lost = works & ((steps == 0) | has_left | self._fail(ids, attempt))
        if terms.deadline is not None:  # The server cannot know that no reply will come.
            ticks = jnp.where(is_lost, deadline, ticks)
        jobs = Jobs(
            clients=ids,
            versions=jnp.full_like(ids, self.round),
            steps=steps,
            ticks=ticks,
            whole_ticks=whole_ticks,
            replies=~is_lost,
            is_partial=is_late & ~is_lost,
        )
        # A job that the deadline drops may be longer than ticks can tell.
        is_sound = ((seconds >= 0) & ((seconds <= MOST_SECONDS) | (steps == 0)[None])).all(0)
        wronged = ids.max(where=works & ~is_sound, initial=schedule.faults.of_timing)
        schedule = schedule._replace(
            started=schedule.started + works.sum(),
            faults=schedule.faults._replace(of_timing=wronged),
        )
        return schedule, jobs.only(jobs.exist)

    def learn(self, schedule: Schedule, jobs: Jobs, losses: jax.Array) -> Schedule:
        """Tells the selection how these jobs ended."""
        jobs = jobs.only(self.sizes[jobs.clients] > 0)
        replied = jobs.replies & jnp.isfinite(losses)
        feedback = Feedback(
            clients=jobs.clients,
            replied=replied,
            losses=jnp.where(replied, losses, jnp.nan),
            seconds=to_seconds(jobs.whole_ticks),
            round=self.round,
        )
        state = self.terms.selection.update(schedule.selection, feedback)
        return schedule._replace(selection=checked_state(state, schedule.selection))

    def ticks_to_opening(self, clock: Clock) -> jax.Array:
        """Returns how long it is until another client becomes available, or NEVER."""
        if self.terms.availability is None:
            return jnp.asarray(NEVER)
        waits = self.terms.availability.ticks_to_opening(jnp.arange(len(self.sizes)), clock)
        return waits.min(where=self.sizes > 0, initial=NEVER)

    def _stay(self, ids: jax.Array, clock: Clock) -> jax.Array:
        """Returns the ticks for which each client stays available."""
        if self.terms.availability is None:
            return jnp.full_like(ids, NEVER)
        return self.terms.availability.ticks_left(ids, clock)

    def _fail(self, ids: jax.Array, attempt: ArrayLike) -> jax.Array:
        if self.terms.failure_rate is None:
            return jnp.zeros(ids.shape, bool)

        def lot(client: jax.Array) -> jax.Array:
            key = derive(self.key, Purpose.FAILURE, self.round, client, attempt)
            return jax.random.uniform(key)

        return jax.vmap(lot)(ids) < self.terms.failure_rate

    def _seconds(self, ids: jax.Array, clock: Clock, attempt: ArrayLike) -> jax.Array:
        """Returns the times of the download, the training and the upload, as [3, jobs]."""

        def time_of(client: jax.Array) -> JobTime:
            size = self.sizes[client]
            samples, epochs = count_samples(self.options, size), self.options.epochs
            if self.options.local_steps is not None:
                epochs = jnp.maximum(samples, 1) / jnp.maximum(size, 1)
            job = Job(
                client=client,
                samples=samples * jnp.float32(self.rule.relative_work(epochs)),
                bytes_down=self.bytes_down,
                bytes_up=self.bytes_up,
                round=self.round,
                clock=clock.seconds,
                key=derive(self.key, Purpose.JOB, self.round, client, attempt),
                client_key=derive(self.key, Purpose.SPEEDS, client),
            )
            return self.terms.time_of(job)

        return jnp.array(jax.vmap(time_of)(jnp.maximum(ids, 0)))

    def _steps_within(self, spare: jax.Array, training: jax.Array, sizes: jax.Array) -> jax.Array:
        """Returns the most steps that fit into the `spare` ticks, if all take `training` ticks.

        It searches, because a quotient is rounded differently on different hardware.
        """
        samples = count_samples(self.options, sizes).astype(jnp.float32)

        def halve(_: jax.Array, bounds: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            fitting, too_many = bounds
            steps = fitting + (too_many - fitting) // 2
            done = count_samples(self.options, sizes, steps).astype(jnp.float32)
            fits = done * training <= samples * spare
            return jnp.where(fits, steps, fitting), jnp.where(fits, too_many, steps)

        bounds = jnp.zeros_like(sizes), count_steps(self.options, sizes)
        return jax.lax.fori_loop(0, 31, halve, bounds)[0]
