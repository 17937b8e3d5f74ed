"""A model's features are the input of its last linear layer, however the model is written."""

import flax.linen as nn
import jax
import numpy as np
import pytest
from flax import nnx

import fedjax_act as fa

pytestmark = pytest.mark.quick
BATCH = {"x": np.random.default_rng(0).random((3, 14, 14, 2), np.float32), "y": np.arange(3)}


class DefinedFirst(nn.Module):
    @nn.compact
    def __call__(self, x):
        head = nn.Dense(5, name="head")
        return head(inputs=nn.tanh(nn.Dense(5)(x.reshape(len(x), -1))))


class ConvHead(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.Conv(5, (1, 1), name="head")(nn.relu(nn.Conv(4, (3, 3))(x))).mean((1, 2))


class InNNX(nnx.Module):
    def __init__(self, rngs):
        self.conv, self.head = nnx.Conv(2, 4, (3, 3), rngs=rngs), nnx.Linear(4, 5, rngs=rngs)

    def __call__(self, x):
        return self.head(nnx.relu(self.conv(x)).max((1, 2)))


class Rematerialized(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.remat(nn.Dense)(5)(nn.Dense(5)(x.reshape(len(x), -1)))


def output_of(model):
    def run(key):
        variables = fa.initialize(model, key, BATCH["x"])
        return variables["params"], fa.classifier(model)(variables, key, BATCH, np.ones(3, bool))

    return jax.jit(run)(jax.random.key(0))


@pytest.mark.parametrize(
    "make",
    [lambda: fa.CNN(classes=5, width=2), DefinedFirst, ConvHead, lambda: InNNX(nnx.Rngs(0))],
    ids=["built-in", "defined first", "convolution", "nnx"],
)
def test_the_head_makes_the_logits_of_the_features(make):
    params, output = output_of(make())
    kernel, bias = np.array(params["head"]["kernel"]), np.array(params["head"]["bias"])
    logits = np.array(output.features) @ kernel.reshape(-1, 5) + bias
    np.testing.assert_allclose(logits, output.logits, atol=1e-5)


def test_an_earlier_layer_never_stands_in_for_a_head_that_is_out_of_reach():
    assert output_of(Rematerialized())[1].features is None


def test_the_cnn_has_pfllibs_weights():
    shapes = jax.eval_shape(
        lambda: fa.initialize(fa.CNN(classes=10), jax.random.key(0), np.zeros((1, 28, 28, 1)))
    )
    kernels = {name: layer["kernel"].shape for name, layer in shapes["params"].items()}
    assert kernels == {
        "conv1": (5, 5, 1, 32),
        "conv2": (5, 5, 32, 64),
        "dense": (1024, 512),
        "head": (512, 10),
    }
