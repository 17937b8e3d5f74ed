"""The noise that is really added, the sampling that really runs, and the account of both."""

import math

import chex
import hypothesis
import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy import optimize, stats

import fedjax_act as fa
from tests.runs import on_cpu_devices

VALUES = 20_000


class WithExtra(fa.Rule):
    def server_memory(self, variables):
        return jnp.zeros(VALUES), 0.0

    def reply(self, visit, trained):
        update = optax.tree.sub(trained, visit.server)
        return fa.Reply(update=update, extra=2 * update["params"])

    def combine(self, tally):
        return tally.update, (tally.extra, tally.share)


def loss(variables, key, batch, mask):
    mean = batch.mean(where=mask)
    statistics = {"batch_stats": {"mean": jnp.full(VALUES, mean)}}
    return fa.LossOutput(loss=-mean * variables["params"].sum(), statistics=statistics)


def released(data, sizes=(1,) * 40, mesh=None, **privacy):
    """All that the server learns from one round, and the cohort."""
    privacy = fa.Privacy(**{"clip": 0.5, "noise": 3.0, "cohort": 8, "clients": 40} | privacy)
    algorithm = fa.federate(
        WithExtra(), loss, optax.sgd(1.0), batch_size=1, privacy=privacy, mesh=mesh
    )
    clients = fa.Clients.from_indices([[n] * size for n, size in enumerate(sizes)])
    zeros = jnp.zeros(VALUES)
    state = algorithm.init(jax.random.key(0), {"params": zeros, "batch_stats": {"mean": zeros}})
    cohort = fa.poisson_sample(state.key, 0, clients, 8)
    state, _ = jax.jit(algorithm.step)(state, np.float32(data), cohort)
    assert state.round == 1 and state.server_memory[1] == np.float32(0.2)
    everything = [*jax.tree.leaves(state.variables), state.server_memory[0]]
    return np.stack(everything), np.asarray(cohort.ids)[cohort.ids >= 0]


def check_the_noise(mesh=None):
    noise, ids = released(np.zeros(40), mesh=mesh)
    np.testing.assert_allclose(noise.std(1), 3 * 0.5 / 8, rtol=0.02)
    assert np.abs(np.corrcoef(noise) - np.eye(3)).max() < 0.03
    assert stats.kstest(noise.ravel() / (3 * 0.5 / 8), "norm").pvalue > 0.001
    data = np.linspace(-0.004, 0.004, 40)
    uploads = data[ids, None] * [1, 1, 2]
    uploads *= np.minimum(1, 0.5 / (np.linalg.norm(uploads, axis=1, keepdims=True) * VALUES**0.5))
    signal = released(data, mesh=mesh)[0] - noise
    np.testing.assert_allclose(signal.mean(1), uploads.sum(0) / 8, atol=1e-7)


def test_the_noise_and_the_clip_cover_weights_statistics_and_extras():
    check_the_noise()
    assert released(np.zeros(40), noise_cohort=80)[0].std() == pytest.approx(1.5 / 80, rel=0.02)


def test_the_noise_is_the_same_on_four_devices():
    program = "from tests.federated.test_privacy import *\nassert jax.device_count() == 4\n"
    on_cpu_devices(program + "check_the_noise(jax.sharding.Mesh(jax.devices(), 'c'))", devices=4)


def test_no_clients_data_moves_the_release_by_more_than_the_clip():
    data, sizes = np.linspace(-1, 1, 40), np.ones(40, int)
    sizes[target := released(data)[1][0]] = 0
    without = released(data, sizes)[0]
    for value, size, distance in ((7.0, 3, 0.5 / 8), (1e30, 1, 0), (np.nan, 1, 0)):
        data[target], sizes[target] = value, size
        assert np.linalg.norm(released(data, sizes)[0] - without) == pytest.approx(
            distance, abs=1e-4
        )


@pytest.mark.quick
def test_each_client_comes_on_its_own():
    clients = fa.Clients.from_indices(np.arange(100)[:, None])
    draw = jax.jit(jax.vmap(lambda round: fa.poisson_sample(jax.random.key(0), round, clients, 10)))
    cohorts = draw(jnp.arange(4000))
    chex.assert_trees_all_equal(cohorts.sizes > 0, cohorts.ids >= 0)
    came = (np.asarray(cohorts.ids)[..., None] == np.arange(100)).sum(1)
    assert came.max() == 1
    np.testing.assert_allclose(came.mean(0), 0.1, atol=0.02)
    assert came.sum(1).var() == pytest.approx(100 * 0.1 * 0.9, rel=0.1)
    assert stats.binom.sf(cohorts.ids.shape[1], 100, 0.1) < 1e-16


@pytest.mark.quick
@hypothesis.given(
    noise=st.floats(0.7, 30), rounds=st.integers(1, 100), delta=st.sampled_from([1e-3, 1e-5, 1e-8])
)
def test_with_everyone_epsilon_is_the_gaussian_mechanisms(noise, rounds, delta):
    mu = math.sqrt(rounds) / noise  # Balle and Wang (2018), theorem 8

    def excess(epsilon):
        tail = math.exp(epsilon + stats.norm.logcdf(-mu / 2 - epsilon / mu))
        return stats.norm.cdf(mu / 2 - epsilon / mu) - tail - delta

    spent = fa.epsilon_spent(noise, rounds=rounds, delta=delta, clients=7, cohort=7)
    assert spent == pytest.approx(optimize.brentq(excess, 0, 500), rel=1e-5)


def test_a_sampled_rounds_epsilon_is_its_integral_and_a_budget_is_met():
    setting = {"delta": 1e-5, "clients": 100, "cohort": 10}
    epsilon, x = fa.epsilon_spent(0.8, rounds=1, **setting), np.linspace(-10, 12, 400_001)
    without, having = stats.norm.pdf(x, 0, 0.8), stats.norm.pdf(x, 1, 0.8)
    gap = np.maximum(0.9 * without + 0.1 * having - math.exp(epsilon) * without, 0)
    assert 0.98e-5 < np.trapezoid(gap, x) <= 1e-5
    noise = fa.noise_for_budget(2, rounds=50, **setting)
    assert 1.995 < fa.epsilon_spent(noise, rounds=50, **setting) <= 2
