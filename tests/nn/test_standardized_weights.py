import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import fedjax_act as fa

KEY = jax.random.key(0)
BATCH = {"x": np.random.default_rng(0).standard_normal((4, 3, 3, 2), np.float32), "y": np.arange(4)}
MASK = np.ones(4, bool)


def by_hand(kernel):
    filters = kernel.reshape(-1, kernel.shape[-1])
    scores = (filters - filters.mean(0)[None]) / filters.std(0)[None]
    return scores.reshape(kernel.shape) / np.sqrt(len(filters))


def with_standard_kernels(params, layers):
    return params | {n: params[n] | {"kernel": by_hand(params[n]["kernel"])} for n in layers}


def loss_and_gradient(model, params, prepare=lambda params: params):
    def loss(params):
        return fa.classifier(model)({"params": prepare(params)}, KEY, BATCH, MASK).loss

    return jax.jit(jax.value_and_grad(loss))(params)


class TextbookGain(nn.Module):
    @nn.compact
    def __call__(self, x):
        scale, bias = (self.param(n, nn.initializers.ones, x.shape[-1:]) for n in ("scale", "bias"))
        return 1.7128586 * x * jnp.array(scale, ndmin=x.ndim) + jnp.array(bias, ndmin=x.ndim)


@pytest.mark.parametrize(
    ("family", "name", "plain", "layers"),
    [
        (fa.ConvNet, "ws", TextbookGain, ["conv1", "conv2", "conv3"]),
        (fa.ConvNet, "gn-ws", fa.normalization("gn"), ["conv1", "conv2", "conv3"]),
        (fa.MLP, "ws", TextbookGain, ["dense1", "dense2", "dense3"]),
    ],
)
def test_a_model_is_its_plain_twin_with_standardised_kernels(family, name, plain, layers):
    model = family(classes=4, norm=fa.normalization(name), width=8, depth=3)
    params = jax.tree.map(lambda leaf: leaf + 0.05, jax.jit(model.init)(KEY, BATCH["x"])["params"])
    twin = model.clone(norm=plain)
    expected = loss_and_gradient(twin, params, lambda p: with_standard_kernels(p, layers))
    chex.assert_trees_all_close(loss_and_gradient(model, params), expected, rtol=1e-3, atol=2e-5)


def test_the_variance_survives_many_relus():
    model = fa.MLP(classes=2, norm=fa.normalization("ws"), width=512, depth=6)
    x = np.random.default_rng(0).standard_normal((64, 512), np.float32)
    outputs = model.apply(model.init(KEY, x), x, mutable="intermediates")[1]["intermediates"]
    first, last = (outputs[f"dense{layer}_act"][0].var() for layer in (1, 6))
    assert (first, last) == pytest.approx((1, 1), rel=0.15)


def test_a_constant_filter_gives_finite_gradients():
    model = fa.MLP(classes=4, norm=fa.normalization("ws"), width=2, depth=1)
    params = jax.tree.map(jnp.ones_like, model.init(KEY, BATCH["x"])["params"])
    chex.assert_tree_all_finite(loss_and_gradient(model, params))


class InLinen(nn.Module):
    norm: callable = None
    training: bool = False

    @nn.compact
    def __call__(self, x):
        x = nn.Conv(4, (3, 3), name="conv")(x)
        x = jnp.tanh(self.norm()(x) if self.norm else x) * (1 + self.training)
        return nn.Dense(4, name="head")(x.mean((1, 2)))


class InNNX(nnx.Module):
    def __init__(self, rngs):
        self.conv, self.head = nnx.Conv(2, 4, (3, 3), rngs=rngs), nnx.Linear(4, 4, rngs=rngs)

    def __call__(self, x):
        return self.head(jnp.tanh(self.conv(x)).mean((1, 2)))


@pytest.mark.parametrize("make", [InLinen, lambda: InNNX(nnx.Rngs(0))])
def test_the_wrapper_standardises_convolutions_and_keeps_the_variables(make):
    model = make()
    params = fa.initialize(model, KEY, BATCH["x"])["params"]
    wrapped = fa.WeightStandardized(model)
    chex.assert_trees_all_equal_shapes(fa.initialize(wrapped, KEY, BATCH["x"])["params"], params)
    expected = loss_and_gradient(model, params, lambda p: with_standard_kernels(p, ["conv"]))
    chex.assert_trees_all_close(loss_and_gradient(wrapped, params), expected, rtol=1e-4, atol=1e-6)


class Holder(nn.Module):
    model: nn.Module

    def __call__(self, x):
        return self.model(x)


def test_wrappers_nest_and_take_a_model_with_a_part_called_model():
    plain = Holder(InLinen())
    wrapped = fa.Standardized(fa.WeightStandardized(plain), (0.0,), (1.0,))
    params = fa.initialize(wrapped, KEY, BATCH["x"])["params"]
    assert set(params["model"]) == {"conv", "head"}
    expected = loss_and_gradient(
        plain, params, lambda p: {"model": with_standard_kernels(p["model"], ["conv"])}
    )
    chex.assert_trees_all_close(loss_and_gradient(wrapped, params), expected, rtol=1e-4, atol=1e-6)


def test_a_run_standardises_a_model_of_ones_own(tmp_path):
    images = np.random.default_rng(0).integers(256, size=(40, 3, 3, 2), dtype=np.uint8)
    data = fa.load_dataset(((images, np.arange(40) % 4),) * 2)
    options = {"preset": "quick", "clients": 4, "rounds": 1, "out": tmp_path, "quiet": True}
    run = fa.run(**options, dataset=data, model=InLinen, norm="ws")
    params = run.variables["params"]
    stretched = params | {"conv": params["conv"] | {"kernel": 3 * params["conv"]["kernel"] + 1}}
    loss = fa.evaluate(run.model(data), {"params": stretched}, data.test)["loss"]
    assert loss == pytest.approx(run.metrics[-1]["test_loss"], rel=1e-4)


def test_a_model_without_convolutions_is_refused(stripes):
    with pytest.raises(fa.InputError, match="found no 2D convolution"):
        fa.run(preset="quick", dataset=stripes, model="tests.own_models:Open", norm="ws")
