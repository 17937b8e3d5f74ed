"""The compiled layers against plain JAX. `.ci/kernels` runs these under the sanitizers too."""

import os
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from fedjax_act.nn.activations import ACTIVATIONS
from fedjax_act.nn.kernels.primitive import FUSED_ACTIVATIONS, Axis, Operation, compiled_layer
from tests.arrays import assert_close, calls_kernels, needs_kernels, normal
from tests.nn.test_activations import assert_right_at_every_magnitude
from tests.nn.threads import assert_same_on_any_threads

pytestmark = [pytest.mark.quick, needs_kernels]
SHAPES = int(os.environ.get("FEDJAX_ACT_TEST_SHAPES", "24"))


def with_gradients(function, inputs):
    outputs, pull_back = jax.vjp(function, inputs)
    return outputs, pull_back(jax.tree.map(lambda y: normal(y.size, *y.shape), outputs))


def describe(name, shape, window=(1, 1), features=None, padding=None, **moves):
    """Returns an operation whose `in_jax` is XLA's own, and its kernel's shape or None."""
    strides, dilation = moves.get("strides", (1, 1)), moves.get("dilation", (1, 1))
    padding = padding or [((size - 1) // 2, size // 2) for size in window]
    channels = shape[-1]
    kernels = {"convolution": (*window, channels, features), "depthwise": (*window, 1, channels)}

    def plain(x, kernel=None):
        if kernel is None:
            sizes, steps, edges = (1, *window, 1), (1, *strides, 1), ((0, 0), *padding, (0, 0))
            return lax.reduce_window(x, -jnp.inf, lax.max, sizes, steps, edges)
        layout, groups = ("NHWC", "HWIO", "NHWC"), channels // kernel.shape[2]
        return lax.conv_general_dilated(x, kernel, strides, padding, None, dilation, layout, groups)

    kernel = kernels.get(name)
    y = jax.eval_shape(plain, *(np.empty(each, np.float32) for each in (shape, kernel) if each))
    down, across = map(Axis, window, strides, dilation, [before for before, _ in padding])
    return Operation(name=name, out=y.shape[1:], down=down, across=across, in_jax=plain), kernel


def output_of(operation, x, kernel=None, act="linear"):
    inputs = {"x": x} if kernel is None else {"x": x, "kernel": kernel}
    return compiled_layer(operation, act, inputs)[0]


def assert_fused_equals_plain(name, shape, *arguments, act="tanh", addend=False, **options):
    """A normalisation, an addend and an activation, then the layer, then its sums."""
    operation, kernel = describe(name, shape, *arguments, **options)
    rows = (shape[0], 1, 1, shape[-1])
    shapes = {"x": shape, "factor": rows, "offset": rows, "kernel": kernel}
    shapes["addend"] = shape if addend else None
    inputs = {key: normal(seed, *each) for seed, (key, each) in enumerate(shapes.items()) if each}

    def stepwise(inputs):
        x = inputs["x"] * inputs["factor"] + inputs["offset"] + inputs.get("addend", 0)
        y = operation.in_jax(FUSED_ACTIVATIONS[act](x), inputs.get("kernel"))
        return [y, y.sum((1, 2), keepdims=True), (y**2).sum((1, 2), keepdims=True)]

    fused = partial(compiled_layer, operation, act)
    compiled = jax.jit(partial(with_gradients, fused)).lower(inputs).compile()
    assert calls_kernels(compiled) == 2
    assert_close(compiled(inputs), jax.jit(partial(with_gradients, stepwise))(inputs), 3e-5)


@pytest.mark.parametrize("seed", range(SHAPES))
def test_random_layers(seed):
    random = np.random.default_rng(seed)

    def pick(*choices):
        return choices[random.integers(len(choices))]

    channels, features = (pick(1, 3, 8, 13, 16, 24, 37, 70, 128) for _ in range(2))
    shape = (pick(1, 1, 2, 3, 7), pick(*range(7, 21)), pick(*range(7, 21)), channels)
    padding = [(pick(0, 1, 1, 3), pick(0, 1, 1, 2)) for _ in range(2)]
    moves = {"strides": (pick(1, 2, 4), pick(1, 2, 3)), "dilation": (pick(1, 2), pick(1, 2))}
    check = partial(
        assert_fused_equals_plain, act=pick(*FUSED_ACTIVATIONS), addend=pick(False, True)
    )
    match seed % 8:
        case 0:
            check("convolution", shape, (3, 3), features, padding)
        case 1:
            check("convolution", shape, (5, 5), features, padding)
        case 2:
            check("convolution", shape, (pick(1, 2, 3), pick(1, 2, 3)), features, padding, **moves)
        case 3:
            check("convolution", shape, (1, 1), features, strides=pick((1, 1), (2, 2)))
        case 4:
            check("depthwise", shape, pick((3, 3), (5, 5), (7, 7), (2, 4)), padding=padding)
        case 5:
            check("depthwise", shape, (pick(2, 3, 4), pick(1, 3, 4)), padding=padding, **moves)
        case 6:
            # Where an activation levels off, rounding would decide which pixel is the largest.
            window, act = (pick(1, 2, 3), pick(2, 3, 5)), pick("relu", "leaky_relu")
            check("max_pool", shape, window, strides=moves["strides"], act=act)
        case _:
            check("identity", shape)


@pytest.mark.parametrize(
    ("shape", "window", "features"),
    [
        ((1, 70, 67, 9), (3, 3), 20),  # The threads share one image, in several bands.
        ((3, 33, 35, 66), (3, 3), 65),  # Bands, parts, and panels that are not full.
        ((3, 4, 4, 200), (3, 3), 130),  # The kernel is larger than the images.
        ((70, 2, 2, 130), (3, 3), 200),  # So it is here, but in two chunks.
        ((67, 9, 9, 5), (1, 1), 7),  # The most parts, of unequal size.
        ((2, 1, 1, 16), (5, 5), 4),  # Most of the window is padding.
        ((5, 2, 2, 150), (4, 4), 600),  # Taps keep off the padding, in panels of every size.
        ((2, 19, 35, 50), (2, 3), 9),  # So they do in a band that wraps around.
        ((1, 9, 40, 40), (1, 2), 20),  # A panel has several taps, but not all channels.
        ((9, 20, 20, 1), (5, 5), 6),  # One channel.
        ((3, 30, 27, 3), (5, 5), 6),  # So few channels that tiles share a vector.
        ((1, 70, 67, 2), (3, 3), 20),  # So they do in several bands.
        ((3, 4, 4, 70), (5, 5), 70),  # Winograd's larger tiles, with a large kernel.
        ((10, 1, 1, 3001), (1, 1), 129),  # A dense layer.
    ],
)
def test_each_way_of_dividing_the_work(shape, window, features):
    assert_fused_equals_plain("convolution", shape, window, features)


@pytest.mark.parametrize(
    ("size", "stride", "padding"), [(2, 2, 0), (2, 1, 0), (3, 2, 1), (4, 1, 3)]
)
def test_a_pool_gives_its_gradient_to_the_first_largest_pixel(size, stride, padding):
    values, odds = np.float32([-np.inf, -1, 0, np.nan]), [0.6, 0.2, 0.15, 0.05]
    x = np.random.default_rng(0).choice(values, (2, 5, 6, 11), p=odds)
    options = {"padding": [(padding, padding)] * 2, "strides": (stride, stride)}
    operation, _ = describe("max_pool", x.shape, (size, size), **options)
    y, pull_back = jax.vjp(partial(output_of, operation), x)
    dy = normal(0, *y.shape)

    right_y, right_dx = np.empty_like(dy), np.zeros_like(x)
    for image, row, column, channel in np.ndindex(y.shape):
        starts = row * stride - padding, column * stride - padding
        window = image, *(slice(max(start, 0), start + size) for start in starts), channel
        winner = x[window].argmax()  # NumPy takes the first NaN, or else the first largest.
        right_y[image, row, column, channel] = x[window].flat[winner]
        right_dx[window].flat[winner] += dy[image, row, column, channel]
    np.testing.assert_array_equal(y, right_y)
    np.testing.assert_allclose(pull_back(dy)[0], right_dx, atol=1e-5)


def activated(name, x):
    return output_of(describe("identity", x.shape)[0], x, act=name)


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations_and_slopes_over_their_whole_range(name):
    assert_right_at_every_magnitude(name, partial(activated, name), value_error=1e-10)


def test_relu6_at_and_beside_its_corners():
    x = np.float32([-np.inf, -1, 0, 1e-9, 5.9, 6, 7, np.inf, np.nan]).reshape(1, 1, 1, -1)
    ours = with_gradients(partial(activated, "relu6"), x)
    jax.tree.map(np.testing.assert_array_equal, ours, with_gradients(jax.nn.relu6, x))


@pytest.mark.parametrize("window", [(3, 3), (1, 1), (2, 2)])
@pytest.mark.parametrize("poisoned", ["images", "kernel"])
def test_a_nan_stays_in_its_client(window, poisoned):
    ours = partial(output_of, describe("convolution", (2, 5, 7, 9), window, 11)[0])
    clients = jax.jit(jax.vmap(partial(with_gradients, lambda arrays: ours(*arrays))))
    arrays = normal(0, 3, 2, 5, 7, 9), normal(1, 3, *window, 9, 11)
    clean = jax.device_get(clients(arrays))
    arrays[poisoned == "kernel"][1] = np.nan
    dirty = jax.device_get(clients(arrays))
    assert np.isnan(dirty[0][1]).all()
    for before, after in zip(*map(jax.tree.leaves, (clean, dirty)), strict=True):
        np.testing.assert_array_equal(after[::2], before[::2])


def test_results_do_not_depend_on_the_threads():
    program = """
import hashlib, jax
from tests.nn.test_native import describe, normal, output_of, with_gradients
digest = hashlib.sha256()
for name, shape in (
    ("convolution", (37, 12, 12, 24)),
    ("convolution", (3, 4, 4, 200)),
    ("convolution", (5, 2, 2, 200)),
    ("convolution", (37, 12, 12, 1)),
    ("depthwise", (37, 6, 6, 24)),
):
    operation, kernel = describe(name, shape, (3, 3), shape[-1])
    both = jax.jit(lambda arrays: with_gradients(lambda a: output_of(operation, *a), arrays))
    for leaf in jax.tree.leaves(both((normal(0, *shape), normal(1, *kernel)))):
        digest.update(leaf.tobytes())
print(digest.hexdigest())
"""
    assert_same_on_any_threads(program)
