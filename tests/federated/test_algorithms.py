from dataclasses import replace

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import fedjax_act as fa
from fedjax_act.data.clients import with_room
from fedjax_act.storage import checkpoints
from tests import quadratics as q
from tests.federated.test_papers import PAPERS
from tests.federated.test_personal import METHODS
from tests.runs import on_cpu_devices


@pytest.mark.parametrize("name", q.NAMES)
def test_the_contract(name, tmp_path):
    def same(state):
        chex.assert_trees_all_close(state, expected, rtol=2e-5, atol=2e-6)

    def make(**options):
        return q.make(name, loss=q.noisy_loss, **options)

    algorithm = make()
    state, step = q.start(algorithm), jax.jit(algorithm.step, donate_argnums=0)
    for ids in q.COHORTS:
        state, _ = step(state, q.DATA, q.CLIENTS.cohort(ids))
    expected = replace(state, key=jax.random.key_data(state.key))
    assert (expected.round, expected.diverged) == (4, False)

    same(q.scanned(algorithm))
    same(q.scanned(make(client_chunk=2)))
    padded = with_room(q.CLIENTS, capacity=q.CLIENTS.capacity + 9, held=99)
    same(q.scanned(algorithm, clients=padded))

    lanes = jax.vmap(lambda rate: q.scanned(make(rate=rate)))(jnp.array([0.05, 1e30]))
    same(jax.tree.map(lambda leaf: leaf[0], lanes))
    assert lanes.diverged[1]
    chex.assert_tree_all_finite(lanes)

    checkpoints.save(tmp_path, jax.device_get(q.scanned(algorithm, cohorts=q.COHORTS[:2])))
    half = checkpoints.restore(checkpoints.newest(tmp_path), expected)
    same(q.scanned(algorithm, replace(half, key=jax.random.wrap_key_data(half.key)), q.COHORTS[2:]))


def test_each_algorithm_on_cpu_devices():
    on_cpu_devices("""
import chex, jax
from tests import quadratics as q
mesh = jax.sharding.Mesh(jax.devices(), "clients")
assert mesh.size == 2
for name in q.NAMES:
    one, two = (q.scanned(q.make(name, loss=q.noisy_loss, mesh=m)) for m in (None, mesh))
    chex.assert_trees_all_close(one, two, rtol=2e-5, atol=2e-6)
""")


CLOSED_FORMS = [
    *("fedavg", "fedprox", "fedavgm", "fedadam", "fedyogi", "scaffold", "fednova", "fedbn")
]


def test_every_algorithm_is_checked_against_its_equations():
    asynchronous = "fedbuff", "fedasync"  # test_schedule.py has their event loop.
    assert {*CLOSED_FORMS, *PAPERS, *METHODS, *asynchronous} == set(q.NAMES)


def closed_form(name, aggregation):
    """K plain steps on a quadratic go 1 - (1 - rate * curvature)^K of the way to its minimum."""
    steps, sizes = q.EPOCHS * -(-q.SIZES // q.BATCH), q.SIZES
    weights = (sizes > 0) * 1.0 if aggregation == "uniform" else sizes * 1.0
    x, c, controls, own = np.zeros(2), np.zeros(2), np.zeros((5, 2)), {}
    first, second = 0, 1e-6
    for done, cohort in enumerate(q.COHORTS):
        rate, ids = 0.05 * 0.99**done, cohort[sizes[cohort] > 0]
        share, k = weights[ids] / weights[ids].sum(), steps[ids, None]
        curvature, centre = q.CURVATURES[ids], q.CENTRES[ids]
        begin = np.array([[x[0], own.get(i, x[1])] for i in ids])
        if name == "fedprox":
            curvature, centre = (
                curvature + q.MU,
                (curvature * centre + q.MU * x) / (curvature + q.MU),
            )
        if name == "scaffold":
            centre = centre + (controls[ids] - c) / curvature
        ends = centre + (1 - rate * curvature) ** k * (begin - centre)
        update = share @ (ends - x)
        if name == "scaffold":
            controls[ids] += (x - ends) / (k * rate) - c
            c = weights @ controls / weights.sum()
        if name == "fednova":
            update = (share @ k) * (share @ ((ends - x) / k))
        if name == "fedbn":
            own |= dict(zip(ids, ends[:, 1], strict=True))
            update[1] = 0
        if aggregation == "population":
            update *= sizes[ids].sum() / sizes.sum()
        if name == "fedavgm":
            first = 0.9 * first + update
            update = q.SERVER_RATE * first
        if name in ("fedadam", "fedyogi"):
            first = 0.9 * first + 0.1 * update
            gap = second - update**2
            second = second - 0.01 * (gap if name == "fedadam" else np.sign(gap) * update**2)
            update = q.SERVER_RATE * first / (np.sqrt(second) + 1e-3)
        x = x + update
    return x, own


@pytest.mark.parametrize(
    ("name", "aggregation"),
    [(name, "samples") for name in CLOSED_FORMS]
    + [(name, other) for name in ("scaffold", "fednova") for other in ("uniform", "population")],
)
def test_the_closed_form(name, aggregation):
    algorithm = q.make(name, momentum=0, aggregation=aggregation)
    state, (expected, own) = q.scanned(algorithm), closed_form(name, aggregation)
    np.testing.assert_allclose(q.weights(state.variables), expected, rtol=3e-5)
    for client in range(5):
        personal = q.weights(algorithm.personal(state, client))
        np.testing.assert_allclose(personal, [expected[0], own.get(client, expected[1])], rtol=3e-5)


@pytest.mark.parametrize("cohort", [5, 2])
def test_scaffold_reaches_the_optimum_where_fedavg_drifts(cohort):
    pull = q.SIZES[:, None] * q.CURVATURES
    optimum = (pull * q.CENTRES).sum(0) / pull.sum(0)
    cohorts = np.random.default_rng(0).permuted(np.tile(np.arange(5), (150, 1)), axis=1)[:, :cohort]

    def error(name):
        state = q.scanned(q.make(name, momentum=0, sizes=(12, 10)), cohorts=cohorts)
        return np.abs(q.weights(state.variables) - optimum).max()

    assert error("scaffold") < 1e-4
    assert error("fedavg") > 0.03


def slope(variables, key, batch, mask):
    return variables["params"] * batch.mean(where=mask)


def travel(momentum, steps):
    return (steps - momentum * (1 - momentum**steps) / (1 - momentum)) / (1 - momentum)


def test_fednova_counts_momentum():
    algorithm = fa.fednova(slope, optax.sgd(0.1, 0.9), momentum=0.9, batch_size=1)
    state = algorithm.init(jax.random.key(0), {"params": 0.0})
    cohort = fa.Clients.from_indices([[0], [1] * 6]).cohort([0, 1])
    state, _ = algorithm.step(state, jnp.array([5.0, -1.0]), cohort)
    assert state.variables["params"] == pytest.approx(-0.1 * 2 * (1 + travel(0.9, 6)) / 2, rel=1e-5)


def test_scaffolds_correction_does_not_pass_through_momentum():
    algorithm = fa.scaffold(slope, optax.sgd(0.1, 0.9), rate=0.1, batch_size=1, epochs=4)
    state = algorithm.init(jax.random.key(0), {"params": 0.0}, clients=2)
    arguments = jnp.array([5.0, -1.0]), fa.Clients.from_indices([[0], [1]]).cohort([0, 1])
    models = algorithm.client_models(algorithm.step(state, *arguments)[0], *arguments)
    # After one round, both clients move as the mean slope of 2 would move them.
    np.testing.assert_allclose(models["params"], 2 * [2 * -0.1 * 2 * travel(0.9, 4)], rtol=1e-5)


def test_what_makes_no_sense_is_refused():
    with pytest.raises(fa.InputError, match="keep_momentum"):
        fa.fednova(slope, optax.sgd(0.1), momentum=0, batch_size=1, keep_momentum=True)
    with pytest.raises(fa.InputError, match="nothing for clients to keep"):
        q.make("fedbn").init(jax.random.key(0), {"params": {"w": 0.0}}, clients=2)
    with pytest.raises(fa.InputError, match="init's clients"):
        q.make("scaffold").init(jax.random.key(0), {"params": 0.0})
