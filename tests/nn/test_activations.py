import jax
import numpy as np
import pytest
from scipy.special import expit

import fedjax_act as fa
from fedjax_act.nn.activations import ACTIVATIONS

pytestmark = pytest.mark.quick


def tanh(x):
    return np.tanh(x), 4 * expit(2 * x) * expit(-2 * x)


def mish(x):
    gate, slope = tanh(np.logaddexp(0, x))
    return x * gate, gate + x * slope * expit(x)


def gelu(x):
    scale = np.sqrt(2 / np.pi)
    gate, slope = tanh(scale * (x + 0.044715 * x**3))
    return x * (1 + gate) / 2, (1 + gate + x * slope * scale * (1 + 3 * 0.044715 * x**2)) / 2


VALUES_AND_SLOPES = {
    "linear": lambda x: (x, 1),
    "tanh": tanh,
    "hardtanh": lambda x: (np.clip(x, -1, 1), np.where(abs(x) <= 1, 1, 0)),
    "relu": lambda x: (np.maximum(x, 0), np.where(x > 0, 1, 0)),
    "leaky_relu": lambda x: (np.maximum(x, 0.01 * x), np.where(x >= 0, 1, 0.01)),
    "swish": lambda x: (x * expit(x), expit(x) * (1 + x * expit(-x))),
    "mish": mish,
    "gelu": gelu,
}


def assert_right_at_every_magnitude(name, function, value_error):
    """The float32 `function` of images has the value and the slope of the float64 formula."""
    largest = float(np.finfo(np.float32).max)
    sizes = np.concatenate([np.arange(0, 100, 1 / 32), np.geomspace(1e-35, largest, 1000)])
    x = np.concatenate([sizes, -sizes, [np.nan]]).astype(np.float32)
    both = jax.jit(lambda x: (function(x), jax.grad(lambda x: function(x).sum())(x)))
    value, slope = map(np.ravel, both(x.reshape(1, 1, 1, -1)))
    right_value, right_slope = VALUES_AND_SLOPES[name](x[:-1].astype(float))
    np.testing.assert_allclose(value[:-1], right_value, rtol=1e-5, atol=value_error)
    np.testing.assert_allclose(slope[:-1], right_slope, rtol=1e-5, atol=5e-6)
    assert np.isnan(value[-1])
    if name in ("tanh", "swish", "mish", "gelu"):  # The others' slopes are constants.
        assert np.isnan(slope[-1])


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_value_and_slope_at_every_magnitude(name):
    assert_right_at_every_magnitude(name, fa.activation(name), value_error=2e-6)


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_does_not_hide_nan(name):
    assert np.isnan(fa.activation(name)(np.float32("nan")))


@pytest.mark.parametrize("spelling", ["Leaky-ReLU", "LEAKY_RELU", "LeakyReLU"])
def test_any_spelling(spelling):
    assert fa.activation(spelling) is ACTIVATIONS["leaky_relu"]


def test_a_misspelling_gets_the_nearest_name():
    with pytest.raises(fa.InputError, match="Did you mean swish"):
        fa.activation("swich")
