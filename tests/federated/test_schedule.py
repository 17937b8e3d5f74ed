"""The two drivers, against closed forms and a plain loop over events in NumPy."""

import heapq
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fedjax_act as fa
from experiments.model_versions import count_versions
from fedjax_act.federated.schedule.clock import NEVER, Clock

SIZES = np.array([2, 7, 4, 3, 12, 5, 6, 1])
CENTRES = np.random.RandomState(0).normal(size=(8, 2)).round(2)
OWNERS = np.arange(8).repeat(SIZES)
DATA = np.float32(CENTRES[OWNERS])
CLIENTS = fa.natural_split(OWNERS, clients=8)
RATE, BATCH, EPOCHS = 0.1, 2, 2
SECONDS = np.array([1.0, 2.5, 0.7, 9.1, 1.3, 3.2, 2.0, 0.4])  # Some jobs end together.


def loss(variables, key, batch, mask):
    return ((variables["params"][None] - batch) ** 2 / 2).sum(1).mean(where=mask)


def noisy_loss(variables, key, batch, mask):
    return loss(variables, key, batch, mask) * jax.random.uniform(key)


def algorithm_of(rule=None, loss=loss, **options):
    options = {"batch_size": BATCH, "epochs": EPOCHS} | options
    return fa.federate(rule or fa.Rule(), loss, optax.sgd(RATE), **options)


def own_seconds(job):
    return jnp.asarray(SECONDS)[job.client]


def run(driver, algorithm, rounds, seed=0, data=DATA, variables=None):
    def whole(key):
        first = algorithm.init(key, variables or {"params": jnp.zeros(2)}, clients=8)
        state = driver.start(first, data)
        return jax.lax.scan(lambda state, _: driver.step(state, data), state, length=rounds)

    state, infos = jax.jit(whole)(jax.random.key(seed))
    return state, jax.device_get(infos)


def trained(start, client, steps=None):
    """Gradient descent on a quadratic, in closed form."""
    steps = EPOCHS * -(-SIZES[client] // BATCH) if steps is None else steps
    return CENTRES[client] + (1 - RATE) ** steps * (start - CENTRES[client])


class LowestFree(fa.Selection):
    def draw(self, state, request):
        return request.top(-((jnp.arange(8) + 3 * request.round) % 8))


def event_loop(rounds, concurrency, buffer, combine, deadline=np.inf, by_size=False):
    """One event at a time, each with its own copy of the model. It picks as LowestFree does."""
    now, version, model = 0, 0, np.zeros(2)
    running, buffered, log = [], [], []
    places = list(range(concurrency))
    while version < rounds:
        if not running or running[0][0] > now:
            busy = {job[2] for job in running} | {reply[0] for reply in buffered}
            free = sorted(set(range(8)) - busy, key=lambda client: (client + 3 * version) % 8)
            chosen = free[: len(places)]
            for client in sorted(chosen) if not running and not buffered else chosen:
                end = now + round(1000 * min(SECONDS[client], deadline))
                heapq.heappush(running, (end, heapq.heappop(places), client, version, model))
        now, place, client, started, start = heapq.heappop(running)
        heapq.heappush(places, place)
        if SECONDS[client] <= deadline:
            buffered.append((client, version - started, start, trained(start, client)))
        if len(buffered) == buffer:
            clients, staleness, _, _ = zip(*buffered, strict=True)
            steps = [combine(model, *reply[1:]) for reply in buffered]
            model = model + np.average(steps, 0, SIZES[list(clients)] if by_size else None)
            log.append((now / 1000, clients, staleness))
            version, buffered = version + 1, []
    return model, log


def fedbuff_step(model, staleness, start, end):
    return (end - start) / np.sqrt(1 + staleness)


def fedasync_step(model, staleness, start, end):
    share = 0.6 / (1 + staleness)
    return (1 - share) * model + share * end - model


@pytest.mark.parametrize(
    ("rule", "combine", "concurrency", "buffer", "more"),
    [
        (fa.FedBuff(), fedbuff_step, 5, 2, {}),
        (fa.FedBuff(), fedbuff_step, 8, 3, {"client_chunk": 2, "aggregation": "samples"}),
        (fa.FedBuff(), fedbuff_step, 2, 5, {"deadline": 9.0}),
        (fa.FedAsync(mu=0.0, mixing=0.6, exponent=1.0), fedasync_step, 4, 1, {}),
    ],
)
def test_asynchronous_rounds_agree_with_an_event_loop(rule, combine, concurrency, buffer, more):
    options = dict(more)
    deadline = options.pop("deadline", None)
    algorithm = algorithm_of(rule, **options)
    driver = fa.asynchronous(
        algorithm,
        CLIENTS,
        concurrency=concurrency,
        buffer=buffer,
        timing=own_seconds,
        selection=LowestFree(),
        deadline=deadline,
    )
    state, infos = run(driver, algorithm, 40)
    by_size = "aggregation" in more
    model, log = event_loop(40, concurrency, buffer, combine, deadline or np.inf, by_size)
    clocks, clients, staleness = zip(*log, strict=True)
    np.testing.assert_array_equal(infos.clients, clients)
    np.testing.assert_array_equal(infos.timeline.staleness, staleness)
    np.testing.assert_allclose(infos.timeline.clock, clocks, atol=1e-9)
    np.testing.assert_allclose(state.variables["params"], model, atol=2e-6)
    assert np.max(staleness) >= (1 if deadline else 4)
    assert infos.timeline.lost.any() == bool(deadline)


def test_fedbuff_with_equal_times_and_a_buffer_of_everyone_at_work_is_fedavg():
    plain = algorithm_of(loss=noisy_loss)
    state = plain.init(jax.random.key(0), {"params": jnp.zeros(2)})
    step, cohorts = jax.jit(plain.step), []
    for _ in range(6):
        state, info = step(state, DATA, fa.sample(state.key, state.round, CLIENTS, 3))
        cohorts.append(info.clients)
    buffered = algorithm_of(fa.FedBuff(), noisy_loss)
    for driver, algorithm in [
        (fa.asynchronous(buffered, CLIENTS, concurrency=3, buffer=3), buffered),
        (fa.synchronous(plain, CLIENTS, cohort=3), plain),
    ]:
        last, infos = run(driver, algorithm, 6)
        np.testing.assert_array_equal(infos.clients, cohorts)
        np.testing.assert_array_equal(last.variables["params"], state.variables["params"])
        assert infos.timeline.clock.tolist() == [1, 2, 3, 4, 5, 6]


def test_the_numbers_of_versions_that_nvflare_publishes():
    fedavg = count_versions("fedavg")
    assert min(fedavg) <= 28 <= max(fedavg)
    assert np.mean(count_versions("fedbuff")) == pytest.approx(6343, rel=0.03)


def test_uniform_asynchronous_draws_are_even_and_never_pick_a_busy_client():
    algorithm = algorithm_of(fa.FedBuff())
    timing = lambda job: jax.random.exponential(job.key)  # noqa: E731
    driver = fa.asynchronous(algorithm, CLIENTS, concurrency=5, buffer=3, timing=timing)
    _, infos = run(driver, algorithm, 3000)
    np.testing.assert_allclose(np.bincount(infos.clients.ravel()), 9000 / 8, rtol=0.08)
    ends = np.arange(3000)[:, None].repeat(3, 1)
    starts = ends - infos.timeline.staleness
    for client in range(8):  # Its next job starts only once its last reply has been applied.
        own = infos.clients == client
        assert (starts[own][1:] > ends[own][:-1]).all()


def test_a_job_takes_the_time_of_its_samples_and_its_compressed_bytes():
    speeds = fa.Speeds.of(np.arange(1, 9), download_mbps=8e-6, upload_mbps=np.full(8, 16e-6))
    wide = {"params": jnp.zeros((50, 2))}

    def wide_loss(variables, key, batch, mask):
        return loss({"params": variables["params"].mean(0)}, key, batch, mask)

    for rule, work, transform in ((None, 1, None), (None, 1, fa.sign()), (fa.FedSAM(), 2, None)):
        algorithm = algorithm_of(rule, wide_loss, transform=transform)
        driver = fa.synchronous(algorithm, CLIENTS, cohort=3, timing=speeds)
        _, infos = run(driver, algorithm, 5, variables=wide)
        assert infos.upload_bytes < 20 if transform else infos.upload_bytes == 400
        seconds = 400 / 1 + work * EPOCHS * SIZES / np.arange(1, 9) + infos.upload_bytes / 2
        expected = seconds[infos.clients].max(1).cumsum()
        np.testing.assert_allclose(infos.timeline.clock, expected, atol=3e-3)


@pytest.mark.parametrize("late", ["drop", "partial"])
@pytest.mark.parametrize("length", [{"epochs": 2}, {"epochs": 1, "local_steps": 7}])
@pytest.mark.parametrize("chunk", [1, 3])
def test_a_late_client_sends_nothing_or_the_steps_that_fit(late, length, chunk):
    def timing(job):
        return fa.JobTime(download=0.5, training=job.samples, upload=job.client / 2)

    algorithm = algorithm_of(client_chunk=chunk, **length)
    driver = fa.synchronous(algorithm, CLIENTS, cohort=8, timing=timing, deadline=4.6, late=late)
    state, infos = run(driver, algorithm, 1)
    models, samples, cut = [], 0, 0
    for client, size in enumerate(SIZES):
        epoch = [min(BATCH, size - start) for start in range(0, size, BATCH)]
        batches = (epoch * 7)[:7] if "local_steps" in length else epoch * 2
        steps = int((0.5 + np.cumsum(batches) + client / 2 <= 4.6).sum())
        if steps == len(batches) or (steps and late == "partial"):
            models.append(trained(np.zeros(2), client, steps))
            samples, cut = samples + sum(batches[:steps]), cut + (steps < len(batches))
    expected = np.mean(models, 0) if models else 0
    np.testing.assert_allclose(state.variables["params"], expected, atol=1e-6)
    timeline = infos.timeline
    assert (timeline.lost[0], timeline.partial[0]) == (8 - len(models), cut)
    assert (infos.samples[0], infos.senders[0], timeline.started[0]) == (samples, len(models), 8)
    assert timeline.clock[0] == 4.6


@pytest.mark.parametrize("personal_epochs", [None, 2, 4])
def test_a_deadline_cuts_a_rules_further_training_to_the_same_share(personal_epochs):
    algorithm = algorithm_of(fa.Ditto(lam=0.0, personal_epochs=personal_epochs))
    times = (personal_epochs or EPOCHS) // EPOCHS
    terms = {"timing": lambda job: job.samples, "deadline": 6 * (1 + times), "late": "partial"}
    state, _ = run(fa.synchronous(algorithm, CLIENTS, cohort=8, **terms), algorithm, 1)
    # Client 4 has time for 6 of its 24 samples, which are 3 steps of the shared model.
    own = algorithm.personal(state, 4)["params"]
    np.testing.assert_allclose(own, trained(np.zeros(2), 4, 3 * times), atol=1e-6)


def test_a_rules_further_epochs_take_their_whole_time_beside_a_few_local_steps():
    algorithm = algorithm_of(fa.Ditto(personal_epochs=3), epochs=1, local_steps=1)
    driver = fa.synchronous(algorithm, CLIENTS, cohort=8, timing=lambda job: job.samples)
    _, infos = run(driver, algorithm, 1)
    np.testing.assert_allclose(infos.timeline.seconds[0], np.minimum(SIZES, BATCH) + 3 * SIZES)


def test_a_deadline_drops_a_job_of_any_length():
    algorithm = algorithm_of()
    timing = lambda job: jnp.where(job.client == 3, 1e30, 1)  # noqa: E731
    driver = fa.synchronous(algorithm, CLIENTS, cohort=8, timing=timing, deadline=5)
    state, infos = run(driver, algorithm, 1)
    assert not state.diverged and infos.timeline.lost.tolist() == [1]


def test_a_late_clock_keeps_its_milliseconds_and_stops_at_its_limit():
    algorithm = algorithm_of()
    timing = lambda job: fa.JobTime(0.001, 700_000, 700_000)  # noqa: E731
    state, infos = run(fa.synchronous(algorithm, CLIENTS, cohort=1, timing=timing), algorithm, 1500)
    assert infos.timeline.clock[1000] == pytest.approx(1001 * 1_400_000.001, abs=1e-4)
    assert state.diverged and state.round == 2 * 10**9 // 1_400_000
    with pytest.raises(fa.InputError, match="reached its limit"):
        infos.timeline.check()


def test_a_round_that_nobody_finishes_takes_its_time_and_moves_nothing():
    algorithm = algorithm_of(server_optimizer=optax.sgd(1.0, momentum=0.9))
    timing = lambda job: jnp.where(job.round == 0, 1.0, 50.0)  # noqa: E731
    driver = fa.synchronous(algorithm, CLIENTS, cohort=3, timing=timing, deadline=10)
    first, _ = run(driver, algorithm, 1)
    state, infos = run(driver, algorithm, 3)
    assert infos.timeline.clock.tolist() == [1, 11, 21]
    assert (int(state.round), bool(state.diverged)) == (3, False)
    np.testing.assert_array_equal(state.variables["params"], first.variables["params"])


def test_an_asynchronous_round_ends_although_every_job_is_lost():
    algorithm = algorithm_of(fa.FedBuff())
    driver = fa.asynchronous(algorithm, CLIENTS, concurrency=2, buffer=1, failure_rate=1.0)
    state, infos = run(driver, algorithm, 2)
    assert (infos.clients == -1).all() and not state.variables["params"].any()
    assert infos.timeline.clock.tolist() == [51, 102]


def test_jobs_fail_at_their_rate_and_the_server_waits_for_them():
    algorithm = algorithm_of()
    driver = fa.synchronous(algorithm, CLIENTS, cohort=8, timing=own_seconds, failure_rate=0.3)
    _, infos = run(driver, algorithm, 500)
    assert infos.timeline.lost.mean() == pytest.approx(8 * 0.3, abs=0.15)
    assert (infos.timeline.lost + infos.senders == 8).all()
    np.testing.assert_allclose(np.diff(infos.timeline.clock), SECONDS.max())


@pytest.mark.parametrize("is_asynchronous", [False, True])
def test_only_available_clients_work_and_the_server_waits_for_the_next(is_asynchronous):
    windows = [[(10, 13.5)], [(50, 52)], *[[(99.9, 0)]] * 6]
    terms = {"timing": lambda job: 1.0, "availability": fa.Availability.of(windows, 100)}
    algorithm = algorithm_of()
    driver = fa.synchronous(algorithm, CLIENTS, cohort=1, **terms)
    if is_asynchronous:
        driver = fa.asynchronous(algorithm, CLIENTS, concurrency=1, buffer=1, **terms)
    _, infos = run(driver, algorithm, 8)
    came = infos.clients[:, 0] >= 0
    # Client 0 leaves during its fourth job, and the last six clients never stay for one.
    replies = list(zip(infos.timeline.clock[came], infos.clients[came, 0], strict=True))
    assert replies[:6] == [(11, 0), (12, 0), (13, 0), (51, 1), (52, 1), (111, 0)]
    assert infos.timeline.lost.sum() == 2


@given(
    st.lists(
        st.tuples(st.integers(0, 19), st.integers(0, 20)).filter(lambda pair: pair[0] != pair[1]),
        max_size=4,
    )
)
def test_the_time_left_in_a_window_is_that_of_a_walk_through_the_seconds(windows):
    def is_open(second):
        at = second % 20
        return not windows or any(a <= at < b if a < b else at >= a or at < b for a, b in windows)

    availability = fa.Availability.of([windows, [(0, 1), (2, 3), (4, 5), (6, 7)]], 20)
    late = 20 * 10**8  # seconds, at which a float32 could not tell minutes apart
    left = _ticks_left(availability, jnp.arange(late, late + 20))
    for second in range(20):
        closed = [later for later in range(40) if not is_open(second + later)]
        assert left[second] == (1000 * closed[0] if closed else NEVER)


@jax.jit
def _ticks_left(availability, seconds):
    return jax.vmap(lambda second: availability.ticks_left(0, Clock(second, 0)))(seconds)


def test_a_rule_sees_the_staleness_and_the_server_as_it_was():
    class Watching(fa.Rule):
        def server_memory(self, variables):
            return 0

        def reply(self, visit, trained):
            seen = {"stale": visit.staleness, "round": visit.round, "memory": visit.server_memory}
            return replace(super().reply(visit, trained), metrics=seen)

        def combine(self, tally):
            return tally.update, tally.server_memory + 1

    algorithm = algorithm_of(Watching())
    driver = fa.asynchronous(algorithm, CLIENTS, concurrency=4, buffer=1, timing=own_seconds)
    _, infos = run(driver, algorithm, 30)
    staleness = infos.timeline.staleness[:, 0]
    assert staleness.max() > 3
    np.testing.assert_array_equal(infos.metrics["stale"], staleness)
    np.testing.assert_array_equal(infos.metrics["round"], np.arange(30) - staleness)
    np.testing.assert_array_equal(infos.metrics["memory"], infos.metrics["round"])


@pytest.mark.parametrize("rule", [fa.Rule(), fa.FedBuff(), fa.FedAsync()])
def test_stale_statistics_stay_between_the_servers_and_the_clients(rule):
    def tracking(variables, key, batch, mask):
        statistics = {"batch_stats": {"var": jnp.float32(0.01)}}
        return fa.LossOutput(loss=loss(variables, key, batch, mask), statistics=statistics)

    algorithm = algorithm_of(rule, tracking)
    driver = fa.asynchronous(algorithm, CLIENTS, concurrency=8, buffer=1)
    variables = {"params": jnp.zeros(2), "batch_stats": {"var": 1.0}}
    state, _ = run(driver, algorithm, 8, variables=variables)
    assert 0.0099 < state.variables["batch_stats"]["var"] < 0.02


def test_runs_side_by_side_have_the_schedules_that_they_have_alone():
    algorithm = algorithm_of(fa.FedBuff(), noisy_loss)
    terms = {"timing": own_seconds, "failure_rate": 0.2, "selection": fa.PowerOfChoice()}
    driver = fa.asynchronous(algorithm, CLIENTS, concurrency=4, buffer=2, **terms)

    def whole(seed):
        state = driver.start(algorithm.init(jax.random.key(seed), {"params": jnp.zeros(2)}), DATA)
        state, infos = jax.lax.scan(lambda state, _: driver.step(state, DATA), state, length=15)
        return state.variables["params"], infos.clients, infos.timeline.clock

    together = jax.jit(jax.vmap(whole))(jnp.arange(3))
    for ours, alone in zip(together, jax.lax.map(whole, jnp.arange(3)), strict=True):
        np.testing.assert_allclose(ours, alone, atol=1e-6)


def test_the_state_does_not_grow_with_the_population():
    def size_with(count):
        clients = fa.natural_split(np.arange(count), clients=count)
        algorithm = algorithm_of(fa.FedBuff())
        driver = fa.asynchronous(algorithm, clients, concurrency=4, buffer=2)
        first = algorithm.init(jax.random.key(0), {"params": jnp.zeros(2)})
        state = jax.eval_shape(driver.start, first, np.zeros((count, 2), np.float32))
        return sum(leaf.size for leaf in jax.tree.leaves(state))

    assert size_with(10) == size_with(10_000)


class Repeating(fa.Selection):
    def draw(self, state, request):
        return jnp.zeros(request.count, int)


@pytest.mark.parametrize(
    ("terms", "cause"),
    [
        ({"timing": lambda job: jnp.where(job.round == 2, jnp.nan, 1)}, "does not last from 0"),
        ({"timing": lambda job: 1.0 - job.round}, "does not last from 0"),
        ({"selection": Repeating()}, "chose a client twice"),
    ],
)
def test_an_impossible_time_or_draw_stops_the_run_and_is_named(terms, cause):
    algorithm = algorithm_of()
    state, infos = run(fa.synchronous(algorithm, CLIENTS, cohort=2, **terms), algorithm, 5)
    assert state.diverged and state.round == (2 if "timing" in terms else 0)
    with pytest.raises(fa.InputError, match=cause):
        infos.timeline.check()


@pytest.mark.parametrize(
    ("terms", "cause"),
    [
        ({"deadline": 3}, "need a timing"),
        ({"dedline": 3}, "Did you mean deadline"),
        ({"timing": fa.Speeds.of([1, 2])}, "has 2 clients, and the federation has 8"),
        ({"timing": lambda job: jnp.ones(2)}, "one number of seconds"),
        ({"selection": fa.Oort}, "an instance of Selection"),
        ({"selection": fa.PowerOfChoice(1)}, "has 1 candidates"),
        ({"failure_rate": 2}, "from 0 to 1"),
    ],
)
def test_terms_that_cannot_work_are_refused(terms, cause):
    algorithm = algorithm_of()
    with pytest.raises(fa.InputError, match=cause):
        run(fa.synchronous(algorithm, CLIENTS, cohort=2, **terms), algorithm, 1)


def test_privacy_takes_a_clock_and_failures_and_nothing_else():
    algorithm = algorithm_of(privacy=fa.Privacy(clip=1.0, noise=1.0, cohort=3, clients=8))
    state = algorithm.init(jax.random.key(0), {"params": jnp.zeros(2)})
    step = jax.jit(algorithm.step)
    for _ in range(4):
        state, _ = step(state, DATA, fa.poisson_sample(state.key, state.round, CLIENTS, 3))
    timed, _ = run(fa.synchronous(algorithm, CLIENTS, cohort=3, timing=own_seconds), algorithm, 4)
    np.testing.assert_allclose(timed.variables["params"], state.variables["params"], atol=1e-6)
    # Without its noise, an empty round would show that nobody came.
    failing, _ = run(fa.synchronous(algorithm, CLIENTS, cohort=3, failure_rate=1), algorithm, 1)
    assert failing.variables["params"].all()

    always = fa.Availability.of([[]] * 8)
    for terms in ({"deadline": 3}, {"selection": fa.BySize()}, {"availability": always}):
        with pytest.raises(fa.InputError, match="Privacy's account holds only"):
            fa.synchronous(algorithm, CLIENTS, cohort=3, timing=own_seconds, **terms)
    with pytest.raises(fa.InputError, match="asynchronous rounds"):
        fa.asynchronous(algorithm, CLIENTS, concurrency=3, buffer=3)
    with pytest.raises(fa.InputError, match="cohort is 5, and the Privacy"):
        fa.synchronous(algorithm, CLIENTS, cohort=5)
