from dataclasses import replace
from functools import partial

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fedjax_act as fa

KEY = jax.random.key(0)
X = 3 + 2 * np.random.default_rng(0).standard_normal((6, 3, 2, 8), np.float32)
PADDED, MASK = np.float32([1, 2, 3, 4, 5, 90, -7, 1e4]).reshape(8, 1, 1, 1), np.arange(8) < 5
EACH_IMAGE = partial(fa.PopulationNorm, form="projected", noise_variance=0.1, noise_draw="image")


@pytest.mark.parametrize(
    ("name", "arguments", "flax_layer"),
    [
        ("bn", {"train": True}, nn.BatchNorm(False, momentum=0.9)),
        ("bn", {"train": False}, nn.BatchNorm(True)),
        ("gn", {}, nn.GroupNorm(4, epsilon=1e-5)),
        ("ln", {}, nn.LayerNorm(1e-5, reduction_axes=(1, 2, 3))),
    ],
)
def test_values_statistics_and_gradients_equal_flaxs(name, arguments, flax_layer):
    variables = jax.tree.map(lambda v: v + np.arange(8) / 8, flax_layer.init(KEY, X))

    def run(layer, **arguments):
        def objective(params, x):
            y, state = layer.apply(
                variables | {"params": params}, x, mutable="batch_stats", **arguments
            )
            return (jnp.sin(y) * X).sum(), (y, state)

        return jax.jit(jax.grad(objective, (0, 1), has_aux=True))(variables["params"], X)

    ours = run(fa.normalization(name)(), **arguments)
    chex.assert_trees_all_close(ours, run(flax_layer), rtol=1e-4, atol=1e-4)


def test_frozen_batchnorm_trains_as_flaxs_tests():
    theirs = nn.BatchNorm(use_running_average=True)
    variables = jax.tree.map(lambda v: v + np.arange(8) / 8, theirs.init(KEY, X))

    def run(apply):
        def objective(params, x):
            y, state = apply(variables | {"params": params}, x, mutable="batch_stats")
            return (jnp.sin(y) * X).sum(), state

        return jax.grad(objective, (0, 1), has_aux=True)(variables["params"], X)

    ours = jax.jit(lambda frozen: run(partial(fa.BatchNorm(frozen).apply, train=True)))(True)
    chex.assert_trees_all_close(ours, run(theirs.apply), rtol=1e-4, atol=1e-4)


def test_padding_stays_out_of_batch_statistics():
    layer = fa.normalization("bn")()
    y, state = layer.apply(layer.init(KEY, PADDED), PADDED, train=True, mask=MASK, mutable=True)
    np.testing.assert_allclose(y[:5].ravel(), (np.arange(1, 6) - 3) / np.sqrt(2), atol=1e-5)
    assert state["batch_stats"]["mean"].item() == pytest.approx(0.1 * 3)
    assert state["batch_stats"]["var"].item() == pytest.approx(0.9 + 0.1 * 2)


@pytest.mark.parametrize("form", ["projected", "scaled", "literal"])
def test_padding_stays_out_of_pns_constraints(form):
    layer = fa.PopulationNorm(form=form)
    _, state = layer.apply(layer.init(KEY, PADDED), PADDED, train=True, mask=MASK, mutable=True)
    mean, square = (state["residuals"][name].item() for name in ("mean", "square"))
    assert (mean, square + 1 - mean**2) == pytest.approx((3, 2))


@pytest.mark.parametrize(
    "norm", [*map(fa.normalization, ["bn", "gn", "ln", "pn", "npn"]), EACH_IMAGE]
)
def test_padding_changes_no_loss_statistic_residual_or_gradient(norm):
    model = fa.ConvNet(classes=3, act=jnp.tanh, norm=norm, depth=3, width=2)
    batch = {"x": X[..., :1], "y": np.arange(6) % 3}

    @jax.jit
    def run(batch, mask):
        def objective(params):
            output = fa.classifier(model)(variables | {"params": params}, KEY, batch, mask)
            output = replace(output, logits=output.logits[:4], features=output.features[:4])
            return sum(
                leaf.sum() for leaf in jax.tree.leaves((output.loss, output.residuals))
            ), output

        return jax.grad(objective, has_aux=True)(variables["params"])

    variables = jax.jit(model.init)(KEY, batch["x"])
    alone = run(jax.tree.map(lambda rows: rows[:4], batch), np.ones(4, bool))
    chex.assert_trees_all_close(run(batch, np.arange(6) < 4), alone, rtol=1e-3, atol=1e-4)
