import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fedjax_act as fa

pytestmark = pytest.mark.quick

KEY = jax.random.key(0)
X = np.random.default_rng(0).standard_normal((5, 2, 2, 3), np.float32)


def perturbed(layer):
    return jax.tree.map(lambda value: value + jnp.array([0.1, 0.5, -0.3]), layer.init(KEY, X))


def train(layer, variables, x=X, key=KEY):
    return layer.apply(variables, x, train=True, rngs={"noise": key}, mutable="residuals")


@pytest.mark.parametrize("form", ["projected", "scaled", "literal"])
def test_an_output_depends_on_neither_the_batch_nor_the_mode(form):
    layer = fa.PopulationNorm(form=form)
    variables = perturbed(layer)
    together = train(layer, variables)[0]
    np.testing.assert_array_equal(train(layer, variables, X[2:3])[0], together[2:3])
    np.testing.assert_array_equal(layer.apply(variables, X), together)


def test_npn_is_pn_at_variance_0_and_in_evaluation():
    pn, npn = fa.PopulationNorm(), fa.normalization("npn")()
    variables = perturbed(pn)
    silent = fa.PopulationNorm(noise_variance=jnp.zeros(()))  # An array, so the noise is drawn.
    chex.assert_trees_all_equal(train(silent, variables), train(pn, variables))
    chex.assert_trees_all_equal(npn.apply(variables, X), pn.apply(variables, X))
    chex.assert_trees_all_equal(train(npn, variables)[1], train(pn, variables)[1])


@pytest.mark.parametrize("mode", ["multiply", "add"])
@pytest.mark.parametrize(("noise", "kurtosis"), [("gaussian", 3), ("uniform", 1.8)])
def test_the_noise_has_the_stated_distribution(noise, kurtosis, mode):
    recipe = {"noise": noise, "noise_mode": mode, "noise_draw": "batch"}
    layer = fa.PopulationNorm(form="literal", noise_variance=0.1, **recipe)
    x = jnp.zeros((2, 40_000)).at[1].set(1)
    variables = layer.init(KEY, x)
    variables["params"] |= {"population_mu": 2 * x[1], "population_gamma": 3 * x[1]}
    at_0, at_1 = np.asarray(train(layer, variables, x)[0], float)
    gamma, mu = at_1 - at_0, -at_0 / (at_1 - at_0)
    draws = np.array([mu / 2 - 1, gamma / 3 - 1] if mode == "multiply" else [mu - 2, gamma - 3])
    np.testing.assert_allclose(draws.mean(1), 0, atol=0.006)
    np.testing.assert_allclose(np.cov(draws), 0.1 * np.eye(2), atol=0.003)
    np.testing.assert_allclose((draws**4).mean(1) / 0.1**2, kurtosis, rtol=0.07)


@pytest.mark.parametrize("form", ["projected", "scaled", "literal"])
@pytest.mark.parametrize(("draw", "between_images"), [("batch", 0), ("image", 0.1)])
def test_a_draw_is_shared_by_an_images_pixels_or_by_the_batch(form, draw, between_images):
    layer = fa.PopulationNorm(form=form, noise_variance=0.1, noise_draw=draw)
    x = jnp.ones((200, 2, 200))  # mu is 0 and gamma 1, so the output is gamma's factor.
    factors = np.asarray(train(layer, layer.init(KEY, x), x)[0], float)
    np.testing.assert_array_equal(factors[:, 0], factors[:, 1])
    assert factors.var(0).mean() == pytest.approx(between_images, abs=0.003)
    assert factors.var(2).mean() == pytest.approx(0.1, abs=0.02)


def test_each_images_noise_scales_the_projected_gradient():
    """The task's gradient is that of PN, had each image's slope carried its noise."""
    noisy = fa.PopulationNorm(form="projected", noise_variance=0.1, noise_draw="image")
    plain, x = fa.PopulationNorm(form="projected"), 4 * X + 1
    variables = plain.init(KEY, x)
    factors = train(noisy, variables, x)[0] / x

    def gradient(layer, upstream):
        return jax.grad(lambda x: (train(layer, variables, x)[0] * upstream).sum())(x)

    expected = gradient(plain, np.cos(X) * factors)
    np.testing.assert_allclose(gradient(noisy, np.cos(X)), expected, atol=1e-3)


@pytest.mark.parametrize("form", ["projected", "scaled", "literal"])
def test_mu_and_gamma_take_no_weight_decay(form):
    mask = fa.decay_mask(fa.PopulationNorm(form=form).init(KEY, X)["params"])
    assert len(mask) == 4
    assert {name for name, decays in mask.items() if decays} == {"scale", "bias"}


def test_a_misspelt_noise():
    with pytest.raises(fa.InputError, match="Did you mean gaussian"):
        fa.PopulationNorm(noise="gausian")


@pytest.mark.parametrize("real", [1, 3, 5])
def test_the_projected_gradient_is_what_least_squares_leaves(real):
    layer, mask = fa.PopulationNorm(form="projected"), np.arange(5) < real
    variables, x = perturbed(layer), 4 * X + 1
    upstream = np.cos(X) * mask.reshape(5, 1, 1, 1)

    def task(params, x):
        y = layer.apply(variables | {"params": params}, x, train=True, mask=mask)
        return (y * upstream).sum()

    of_params, of_x = jax.grad(task, (0, 1))(variables["params"], x)
    slopes = variables["params"]["scale"] * np.exp(variables["params"]["population_log_gamma"])
    for channel, slope in enumerate(slopes):
        plain = slope * upstream[:real, ..., channel].ravel()
        constraints = np.vander(x[:real, ..., channel].ravel(), 2)
        along = constraints @ np.linalg.lstsq(constraints, plain)[0]
        expected = plain - (1 - 1 / real) * along
        np.testing.assert_allclose(of_x[:real, ..., channel].ravel(), expected, atol=2e-4)
    assert not of_x[real:].any()
    assert not of_params["population_shift"].any()
    assert not of_params["population_log_gamma"].any()
