import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fedjax_act as fa

KEY = jax.random.key(0)


def images(*shape):
    return np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)


def numpy_convnet(params, x, act):
    count, height, width, _ = x.shape
    for layer in sorted(name for name in params if name != "head"):
        padded = np.pad(x, ((0, 0), (1, 1), (1, 1), (0, 0)))
        windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (1, 2))
        x = act(
            np.einsum("nhwcij,ijco->nhwo", windows, params[layer]["kernel"]) + params[layer]["bias"]
        )
    pooled = [
        x[:, row : row + 2, column : column + 2].max((1, 2))
        for row in range(0, max(height - 1, 1), 2)
        for column in range(0, max(width - 1, 1), 2)
    ]
    return (
        np.stack(pooled, 1).reshape(count, -1) @ params["head"]["kernel"] + params["head"]["bias"]
    )


@pytest.mark.parametrize(
    ("depth", "parameters"),
    [(3, 440_266), (4, 587_850), (5, 1_210_698), (6, 1_800_778), (7, 3_636_298)],
)
def test_parameter_counts(depth, parameters):
    variables = jax.eval_shape(fa.ConvNet(classes=10, depth=depth).init, KEY, images(1, 32, 32, 3))
    assert sum(leaf.size for leaf in jax.tree.leaves(variables)) == parameters


@pytest.mark.parametrize("shape", [(8, 8, 3), (7, 5, 2), (1, 6, 1)])
def test_equals_a_numpy_network(shape):
    x, mean, deviation = images(3, *shape), (0.4,) * shape[-1], (0.2,) * shape[-1]
    model = fa.Standardized(fa.ConvNet(classes=5, act=jnp.sin, width=8), mean, deviation)
    logits, variables = jax.device_get(jax.jit(model.init_with_output)(KEY, x))
    expected = numpy_convnet(variables["params"], (x / 255 - 0.4) / 0.2, np.sin)
    np.testing.assert_allclose(logits, expected, atol=1e-5)


def test_initialisation_is_pytorchs():
    params = jax.jit(fa.ConvNet(classes=100).init)(KEY, images(1, 4, 4, 3))["params"]
    for name, fan_in in {"conv1": 27, "conv2": 576, "conv4": 1152, "head": 512}.items():
        for values in params[name].values():
            scaled = np.asarray(values) * np.sqrt(fan_in)
            assert -1 <= scaled.min() < -0.8 < 0.8 < scaled.max() <= 1
            assert scaled.var() == pytest.approx(1 / 3, rel=4 / np.sqrt(scaled.size))


def test_bfloat16_keeps_weights_and_logits_in_float32():
    model = fa.ConvNet(classes=10, dtype=jnp.bfloat16)
    shapes = jax.eval_shape(model.init_with_output, KEY, images(1, 8, 8, 3))
    assert {leaf.dtype for leaf in jax.tree.leaves(shapes)} == {np.dtype("float32")}


@pytest.mark.parametrize("bad", [{"depth": 8}, {"depth": 2}, {"width": 0}])
def test_impossible_sizes_are_named(bad):
    with pytest.raises(fa.InputError, match=next(iter(bad))):
        fa.ConvNet(classes=10, **bad)
