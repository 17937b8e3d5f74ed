"""Closed forms. A client's samples all hold one value, and one step at rate 1 moves it there."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import fedjax_act as fa
from fedjax_act.nn.kernels.build import kernel_choice

KEY = jax.random.key(0)
SGD = optax.sgd(1.0)


def toward_the_value(variables, key, batch, mask):
    return jnp.mean(((variables["params"] - batch) ** 2).sum(-1) / 2, where=mask)


def federation(sizes, values):
    data = np.repeat(np.float32(values).reshape(len(sizes), -1), sizes, axis=0)
    holdings = np.split(np.arange(len(data)), np.cumsum(sizes)[:-1])
    return data, fa.Clients.from_indices(holdings)


def one_round(sizes, values, ids=None, loss=toward_the_value, optimizer=SGD, start=None, **options):
    data, clients = federation(sizes, values)
    algorithm = fa.fedavg(loss, optimizer, **{"batch_size": 32} | options)
    variables = {"params": jnp.zeros((1, data.shape[1]))} | (start or {})
    state = algorithm.init(KEY, variables, clients=len(sizes))
    return jax.jit(algorithm.step)(state, data, clients.cohort(ids or range(len(sizes))))


def params(state):
    return state.variables["params"][0].tolist()


@pytest.mark.parametrize("chunk", [1, 2, 3])
def test_clients_without_a_full_batch(chunk):
    state, info = one_round([0, 3, 64], np.eye(3), aggregation="samples", client_chunk=chunk)
    assert params(state) == pytest.approx([0, 3 / 67, 64 / 67])
    assert info.samples == 67


def test_an_empty_client_does_not_dilute_the_uniform_mean():
    assert params(one_round([0, 3, 64], np.eye(3))[0]) == pytest.approx([0, 0.5, 0.5])


@pytest.mark.parametrize(
    ("aggregation", "expected"), [("samples", 3.0), ("uniform", 2.0), ("population", 0.6)]
)
def test_weights_over_a_cohort_of_2_in_10(aggregation, expected):
    state, _ = one_round([10, 30] + [20] * 8, [0, 4] + [99] * 8, [0, 1], aggregation=aggregation)
    assert params(state) == pytest.approx([expected])


def reporting_statistics(variables, key, batch, mask):
    loss = toward_the_value(variables, key, batch, mask)
    return fa.LossOutput(loss=loss, statistics={"batch_stats": batch[0]})


@pytest.mark.parametrize("ids", [[0, 1], [1, 0]])
def test_statistics_are_averaged_with_the_same_weights(ids):
    start = {"batch_stats": jnp.array([7.0, 7.0])}
    state, _ = one_round(
        [10, 30], [[0, 1], [4, 5]], ids, reporting_statistics, start=start, aggregation="samples"
    )
    assert state.variables["batch_stats"].tolist() == pytest.approx([3, 4])


def test_the_server_optimiser_leaves_statistics_alone():
    options = {"start": {"batch_stats": jnp.ones(1)}, "server_optimizer": optax.sgd(2.0)}
    state, _ = one_round([4, 4], [0.1, 0.1], loss=reporting_statistics, **options)
    assert state.variables["batch_stats"].item() == pytest.approx(0.1, abs=1e-6)
    assert params(state) == pytest.approx([0.2])


def test_micro_batches_are_refused_where_they_would_change_statistics():
    with pytest.raises(fa.InputError, match=r"micro_batch_size.*batch_stats"):
        start = {"batch_stats": jnp.ones(1)}
        one_round([4], [1], loss=reporting_statistics, start=start, micro_batch_size=2)


def test_a_step_without_a_real_sample_changes_nothing():
    """Beside a client of 8 steps, one of a single step takes just that one."""

    def counting_steps(variables, key, batch, mask):
        loss = toward_the_value(variables, key, batch, mask)
        return fa.LossOutput(loss=loss, statistics={"steps": variables["steps"] + 1})

    options = {
        "loss": counting_steps,
        "optimizer": optax.chain(optax.add_decayed_weights(0.5), optax.sgd(0.1, 0.9)),
        "start": {"params": jnp.ones((1, 1)), "steps": 0.0},
        "batch_size": 2,
        "keep_momentum": True,
    }
    together, _ = one_round([2, 16], [3, 5], client_chunk=2, **options)
    large, _ = one_round([2, 16], [3, 5], [1], **options)
    assert 2 * params(together)[0] - params(large)[0] == pytest.approx(1 + 0.1 * 1.5, abs=1e-5)
    assert jax.tree.leaves(together.client_optimizer_state)[0][0].item() == pytest.approx(-1.5)
    assert together.variables["steps"] == (1 + 8) / 2


def test_a_padded_client_changes_nobodys_state():
    options = {"optimizer": optax.sgd(1.0, 0.9), "keep_momentum": True, "client_chunk": 2}
    state, info = one_round([2] * 5, [1, 2, 3, 4, 8], [1, 2, 4], **options)
    assert jax.tree.leaves(state.client_optimizer_state)[0].ravel().tolist() == [0, -2, -3, 0, -8]
    assert params(state) == pytest.approx([13 / 3])
    assert info.samples == 6


def test_clients_that_keep_nothing_get_no_table():
    state, _ = one_round([2, 2], [1, 2], optimizer=optax.sgd(1.0, 0.9))
    assert state.client_optimizer_state is None


@pytest.mark.parametrize("poison", [np.nan, np.inf])
@pytest.mark.parametrize("chunk", [1, 3])
def test_one_bad_client_ends_the_run_with_the_last_good_state(poison, chunk):
    data, clients = federation([2, 2, 2], [1, poison, 3])
    algorithm = fa.fedavg(
        toward_the_value,
        optax.sgd(1.0, 0.5),
        server_optimizer=optax.sgd(1.0, 0.5),
        batch_size=2,
        keep_momentum=True,
        client_chunk=chunk,
    )
    step = jax.jit(algorithm.step)
    start = algorithm.init(KEY, {"params": jnp.zeros((1, 1))}, clients=3)
    good, _ = step(start, data, clients.cohort([0, 2]))
    bad, info = step(good, data, clients.cohort([0, 1, 2]))
    later, _ = step(bad, data, clients.cohort([0, 2]))
    assert (params(good), bool(good.diverged)) == ([2], False)
    assert info.clients[info.client_diverged].tolist() == [1]
    for state in (bad, later):
        assert (bool(state.diverged), int(state.round)) == (True, 1)
        chex.assert_trees_all_equal(
            (state.variables, state.server_optimizer_state, state.client_optimizer_state),
            (good.variables, good.server_optimizer_state, good.client_optimizer_state),
        )


@pytest.mark.parametrize("chunk", [1, 2])
def test_a_bad_client_is_dropped_where_asked(chunk):
    options = {"optimizer": optax.sgd(1.0, 0.9), "keep_momentum": True, "client_chunk": chunk}
    state, info = one_round([2, 2, 2], [1, np.nan, 3], drop_diverged=True, **options)
    assert (params(state), bool(state.diverged)) == ([2], False)
    assert info.client_diverged.tolist() == [False, True, False]
    assert info.train_loss == pytest.approx((0.5 + 4.5) / 2)
    assert jax.tree.leaves(state.client_optimizer_state)[0].ravel().tolist() == [-1, 0, -3]


def test_dropping_every_client_is_divergence():
    assert one_round([2, 2], [np.nan, np.nan], drop_diverged=True)[0].diverged


def test_an_overflow_on_the_server_is_divergence():
    state, info = one_round([2], [1e10], server_optimizer=optax.sgd(1e30))
    assert (params(state), bool(state.diverged)) == ([0], True)
    assert not info.client_diverged.any()


def test_padding_never_reads_another_clients_data():
    state, _ = one_round([1, 3, 40], [np.nan, 5, np.nan], [1])
    assert (params(state), bool(state.diverged)) == ([5], False)


def test_under_vmap_one_run_diverges_alone():
    def run(rate):
        return one_round([2, 2], [1, 3], optimizer=optax.sgd(rate), epochs=3)[0]

    states = jax.vmap(run)(jnp.array([0.5, 1e30]))
    assert states.diverged.tolist() == [False, True]
    assert states.variables["params"].ravel().tolist() == [2 * (1 - 0.5**3), 0]


def test_uneven_clients_and_a_decaying_rate_compile_once():
    data, clients = federation([5, 33, 64, 100], [1, 2, 3, 4])
    algorithm = fa.fedavg(toward_the_value, lambda round: optax.sgd(0.5**round), batch_size=32)
    step = jax.jit(algorithm.step, donate_argnums=0)
    state = algorithm.init(KEY, {"params": 0.0})
    for ids in ([0, 1], [2, 3], [3, 0], [1, 2]):
        state, _ = step(state, data, clients.cohort(ids))
    assert (step._cache_size(), int(state.round)) == (1, 4)
    assert jax.random.key_data(KEY).tolist() == [0, 0]  # Donation spared the caller's key.


def test_memory_does_not_grow_with_the_cohort():
    data, clients = federation([4] * 200, np.zeros((200, 10_000)))
    algorithm = fa.fedavg(toward_the_value, optax.sgd(1.0, 0.9), batch_size=2, client_chunk=2)
    state = algorithm.init(KEY, {"params": jnp.zeros((1, 10_000))})

    def scratch_bytes(size):
        with kernel_choice("jax"):  # Else the clients train in a program of their own.
            lowered = jax.jit(algorithm.step).lower(state, data, clients.cohort(range(size)))
        return lowered.compile().memory_analysis().temp_size_in_bytes

    assert 40_000 < scratch_bytes(200) < 1.02 * scratch_bytes(4)


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"batch_size": 0}, "batch_size"),
        ({"epoch": 1}, "Did you mean epochs"),
        ({"epochs": 1.5}, "epochs"),
        ({"client_chunk": 0}, "client_chunk"),
        ({"micro_batch_size": -1}, "micro_batch_size"),
        ({"aggregation": "sample"}, "Did you mean samples"),
        ({"loss": lambda variables, key, batch, mask: batch}, "one number"),
    ],
)
def test_bad_arguments_are_named(options, named):
    with pytest.raises(fa.InputError, match=named):
        one_round([2], [1], **options)


def test_bad_variables_and_data_are_named():
    algorithm = fa.fedavg(toward_the_value, optax.sgd(1, 0.5), batch_size=2, keep_momentum=True)
    with pytest.raises(fa.InputError, match='under "params"'):
        algorithm.init(KEY, {"w": 0.0}, clients=1)
    with pytest.raises(fa.InputError, match="init's clients"):
        algorithm.init(KEY, {"params": 0.0})
    data, clients = federation([2, 2], [1, 2])
    state = algorithm.init(KEY, {"params": 0.0}, clients=2)
    with pytest.raises(fa.InputError, match="same number of rows"):
        algorithm.step(state, (data, data[1:]), clients.cohort([0]))
    with pytest.raises(fa.InputError, match="Give init clients=2"):
        too_small = algorithm.init(KEY, {"params": 0.0}, clients=1)
        jax.jit(algorithm.step)(too_small, data, clients.cohort([0]))
