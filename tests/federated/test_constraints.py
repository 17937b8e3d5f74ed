"""PN's training. Most tests have one layer on fixed inputs, which is frozen weights."""

from functools import partial

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.experimental import io_callback
from scipy.optimize import minimize

import fedjax_act as fa

KEY = jax.random.key(0)
RANDOM = np.random.default_rng(0)
# Four clients, each with a class of its own, whose two channels have other means and spreads.
CLASSES = RANDOM.normal(
    [[[1, -9]], [[3, -6]], [[2, -2]], [[6, -3]]], [[[1, 3]], [[2, 1]]] * 2, (4, 50, 2)
)
X = np.float32(CLASSES.reshape(200, 2))
CLIENTS = fa.Clients.from_indices(np.arange(200).reshape(4, 50))
EVERYONE = CLIENTS.cohort(range(4))


def loss_of(layer, task=lambda y: 0 * y.sum()):
    def loss(variables, key, batch, mask):
        y, written = layer.apply(
            variables, batch, train=True, mask=mask, rngs={"noise": key}, mutable="residuals"
        )
        return fa.LossOutput(loss=task(y), residuals=written["residuals"])

    return loss


def started_at(layer, mu, gamma):
    return layer.apply(layer.init(KEY, X), mu, gamma, method=layer.start_at, mutable=True)[1]


def mu_and_gamma(layer, variables):
    at_0, at_1 = layer.apply(variables, jnp.array([[0.0, 0.0], [1.0, 1.0]]))
    return -at_0 / (at_1 - at_0), at_1 - at_0


@pytest.mark.parametrize("form", ["literal", "scaled"])
def test_one_step_of_descent_and_ascent_is_the_closed_form(form):
    mu, gamma, xi, lam = np.array([[2, -4], [0.5, 0.25], [0.3, -0.2], [0.1, 0.4]])
    weight, rho, rate, layer = 0.7, 0.2, 0.1, fa.PopulationNorm(form=form)
    variables = started_at(layer, mu, gamma) | {"multipliers": {"mean": xi, "square": lam}}
    algorithm = fa.fedavg(
        loss_of(layer, task=lambda y: y.mean(0).sum()),
        optax.sgd(rate),
        batch_size=50,
        constraints=fa.Constraints(weight=weight, rho=rho),
        server_optimizer=optax.sgd(2.0),  # It doubles the step of params, and no other.
    )
    state, info = algorithm.step(algorithm.init(KEY, variables), X, CLIENTS.cohort([0]))

    f = CLASSES[0]
    z = gamma * (f - mu)
    h1, h2 = (f - mu if form == "literal" else z).mean(0), (z**2).mean(0) - 1
    a, b = weight * xi + rho * h1, weight * lam + rho * h2
    if form == "literal":
        gradients = {
            "population_mu": -gamma - a - 2 * b * gamma * z.mean(0),
            "population_gamma": h1 + 2 * b * (z * (f - mu)).mean(0),
        }
    else:
        gradients = {
            "population_shift": -1 - a - 2 * b * z.mean(0),
            "population_log_gamma": ((1 + a + 2 * b * z) * gamma * f).mean(0),
        }
    gradients |= {"scale": z.mean(0), "bias": np.ones(2)}
    expected = {
        "params": jax.tree.map(lambda p, g: p - 2 * rate * g, variables["params"], gradients),
        "multipliers": {"mean": xi + 0.01 * (h1 - xi), "square": lam + 0.01 * (h2 - lam)},
    }
    chex.assert_trees_all_close(state.variables, expected, rtol=1e-5, atol=1e-6)
    assert info.train_loss == pytest.approx(z.mean(0).sum(), rel=1e-5)


def test_a_projected_step_moves_mu_and_gamma_by_the_constraints_alone():
    layer = fa.PopulationNorm(form="projected")
    mu, gamma, xi, lam = np.array([[1.2, -8], [0.9, 3.0], [0.3, -0.2], [0.1, 0.4]])
    variables = started_at(layer, mu, gamma) | {"multipliers": {"mean": xi, "square": lam}}
    optimizer = fa.population_optimizer(optax.sgd(0.5), rate=2.0)
    algorithm = fa.fedavg(loss_of(layer, lambda y: y.mean(0).sum()), optimizer, batch_size=50)
    state, _ = algorithm.step(algorithm.init(KEY, variables), X, CLIENTS.cohort([0]))

    f = CLASSES[0]
    z = gamma * (f - mu)
    a, b = 0.01 * (xi + z.mean(0)), 0.01 * (lam + (z**2).mean(0) - 1)
    steps = {
        "population_shift": 2 * (a + 2 * b * z.mean(0)),
        "population_log_gamma": -2 * ((a + 2 * b * z) * gamma * f).mean(0),
    }
    assert all(abs(first) < 0.1 < abs(second) for first, second in steps.values())
    steps = {name: step.clip(-0.1, 0.1) for name, step in steps.items()}
    steps |= {"scale": -0.5 * z.mean(0), "bias": np.full(2, -0.5)}
    expected = optax.apply_updates(variables["params"], steps)
    chex.assert_trees_all_close(state.variables["params"], expected, rtol=1e-5, atol=1e-6)


def settle(form, constraints, optimizer, clients=CLIENTS):
    layer = fa.PopulationNorm(form=form)
    algorithm = fa.fedavg(loss_of(layer), optimizer, batch_size=200, constraints=constraints)
    state = algorithm.init(KEY, started_at(layer, 1.3 * X.mean(0), 0.7 / X.std(0)))
    cohort = clients.cohort(range(len(clients.sizes)))
    state = jax.lax.fori_loop(0, 40_000, lambda _, s: algorithm.step(s, X, cohort)[0], state)
    return mu_and_gamma(layer, state.variables)


@pytest.mark.parametrize("clients", [CLIENTS, fa.Clients.from_indices([range(200)])])
@pytest.mark.parametrize("form", ["literal", "scaled", "projected"])
def test_mu_and_gamma_return_to_the_datas(form, clients):
    mu, gamma = settle(form, fa.Constraints(weight=0.03, rho=0), optax.sgd(0.01), clients)
    np.testing.assert_allclose(mu, X.mean(0), rtol=0.01)
    np.testing.assert_allclose(gamma, 1 / X.std(0), rtol=0.01)


def test_the_default_recipes_bias_on_clients_of_one_class():
    """The docs quote these. The minimum of the mean objective, by SciPy, is the reference."""

    def objective(point, channel):
        z = point[1] * (CLASSES[..., channel] - point[0])
        h = np.array([z.mean(1), (z**2).mean(1) - 1])
        return (h.mean(1) ** 2).sum() + (h**2).mean(1).sum()

    starts = zip(X.mean(0), 1 / X.std(0), strict=True)
    expected = [minimize(objective, np.float64(start), (c,)).x for c, start in enumerate(starts)]
    mu, gamma = settle("projected", fa.Constraints(), fa.population_optimizer(optax.sgd(0.1)))
    np.testing.assert_allclose(np.transpose([mu, gamma]), expected, rtol=0.005)
    np.testing.assert_allclose(gamma * X.std(0), [0.85, 0.82], atol=0.01)
    np.testing.assert_allclose((mu - X.mean(0)) / X.std(0), [0.26, -0.04], atol=0.01)


class Deep(nn.Module):
    norm: type = fa.PopulationNorm

    @nn.compact
    def __call__(self, x, train=False, mask=None):
        for gain in (30, 1e-3, 1):
            x = nn.relu(self.norm()(gain * nn.Dense(5)(x), train=train, mask=mask))
        return nn.Dense(4)(x)


DATA = {"x": X, "y": np.arange(200) // 50}


@pytest.mark.parametrize("form", ["literal", "scaled"])
def test_the_start_meets_every_layers_constraints(form):
    model = Deep(partial(fa.PopulationNorm, form=form, noise_variance=0.1))
    uneven = fa.Clients.from_indices([range(7), [], range(7, 130), range(130, 200)])
    variables = model.init(KEY, X)

    def worst(variables):
        off = fa.residuals(model, variables, DATA, batch_size=33)
        return np.abs(jax.tree.leaves(off)).max()

    assert worst(variables) > 100
    assert worst(fa.calibrate(model, variables, KEY, DATA, uneven)) < 1e-4


def test_a_start_from_a_sample_weighs_clients_by_size():
    layer, data = fa.PopulationNorm(), {"x": np.repeat(np.float32([[0, 7], [4, 7]]), [10, 30], 0)}
    clients = fa.Clients.from_indices([range(10), range(10, 40)])
    variables = fa.calibrate(layer, layer.init(KEY, data["x"]), KEY, data, clients, samples=6)
    np.testing.assert_allclose(mu_and_gamma(layer, variables), [[3, 7], [3**-0.5, 1]], rtol=1e-5)


def train_deep(model, rounds, **options):
    optimizer = optax.chain(optax.clip_by_global_norm(2), optax.sgd(0.01, 0.9))
    if model.form == "projected":
        optimizer = fa.population_optimizer(optimizer)
    algorithm = fa.fedavg(fa.classifier(model), optimizer, **options)
    variables = jax.jit(lambda: fa.calibrate(model, model.init(KEY, X), KEY, DATA, MIXED))()
    step = lambda state, _: algorithm.step(state, DATA, MIXED.cohort(range(3)))  # noqa: E731
    return jax.lax.scan(step, algorithm.init(KEY, variables), length=rounds)


MIXED = fa.Clients.from_indices(np.split(RANDOM.permutation(200), [41, 110]))


class Shallow(nn.Module):
    noise_variance: float = 0.0
    form: str = "scaled"

    @nn.compact
    def __call__(self, x, train=False, mask=None):
        for _ in range(2):
            noise = {"noise_variance": self.noise_variance, "noise_draw": "batch"}
            norm = fa.PopulationNorm(form=self.form, **noise)
            x = jnp.tanh(norm(nn.Dense(8)(x), train=train, mask=mask))
        return nn.Dense(4)(x)


@pytest.mark.parametrize("form", ["scaled", "projected"])
def test_batch_size_1_trains(form):
    state, infos = train_deep(Shallow(form=form), 10, batch_size=1)
    assert infos.train_loss[-1] < 0.8 * infos.train_loss[0]
    assert fa.evaluate(Shallow(), state.variables, DATA)["accuracy"] > 0.65


def test_npn_in_pieces_and_chunks_is_npn_whole():
    options = {"batch_size": 16, "constraints": fa.Constraints(weight=0.3, rho=0.3)}
    whole, _ = train_deep(Shallow(0.1), 2, client_chunk=1, **options)
    pieces, _ = train_deep(Shallow(0.1), 2, client_chunk=2, micro_batch_size=5, **options)
    chex.assert_trees_all_close(pieces.variables, whole.variables, rtol=1e-4, atol=2e-6)


def test_the_noise_differs_by_client_step_and_round():
    outputs, layer = [], fa.normalization("npn")()

    def keep(y):
        io_callback(lambda v: outputs.append(v.item()), None, jax.lax.stop_gradient(y[0, 0]))
        return y.sum()

    algorithm = fa.fedavg(loss_of(layer, keep), optax.sgd(0.0), batch_size=25, client_chunk=1)
    state, step = algorithm.init(KEY, layer.init(KEY, X)), jax.jit(algorithm.step)
    for _ in range(2):
        state, _ = step(state, np.ones_like(X), EVERYONE)
    jax.effects_barrier()
    assert len(set(outputs)) == len(outputs) == 2 * 4 * 2


def test_multipliers_without_residuals_are_an_error():
    algorithm = fa.fedavg(lambda *_: jnp.zeros(()), optax.sgd(0.1), batch_size=1)
    state = algorithm.init(KEY, fa.PopulationNorm().init(KEY, X))
    with pytest.raises(fa.InputError, match="a residual for each"):
        algorithm.step(state, X, EVERYONE)
