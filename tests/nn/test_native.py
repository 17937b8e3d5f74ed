"""The compiled layers against plain JAX. `.ci/kernels` runs these under the sanitizers too."""

import os
import subprocess
import sys
from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import fedjax_act as fa
from fedjax_act.nn.activations import ACTIVATIONS
from fedjax_act.nn.conv.dispatch import tuned_dense
from fedjax_act.nn.kernels import fusion
from fedjax_act.nn.kernels.build import kernel_choice
from fedjax_act.nn.moments import channel_moments, rescale
from tests.arrays import assert_close, calls_kernels, needs_kernels, normal
from tests.nn.test_activations import assert_right_at_every_magnitude

pytestmark = [pytest.mark.quick, needs_kernels]
SHAPES = int(os.environ.get("FEDJAX_ACT_TEST_SHAPES", "24"))


@pytest.fixture(autouse=True)
def compiled():
    with kernel_choice("compiled"):
        yield


def with_gradients(function, inputs):
    outputs, pull_back = jax.vjp(function, inputs)
    return outputs, pull_back(jax.tree.map(lambda y: normal(y.size, *y.shape), outputs))


def plain_pool(x, _):
    return lax.reduce_window(x, -jnp.inf, lax.max, (1, 2, 2, 1), (1, 2, 2, 1), "VALID")


def convolutions(features, window, **options):
    layers = (kind(features, window, use_bias=False, **options) for kind in (fa.Conv, nn.Conv))
    return [partial(lambda c, x, k: c.apply({"params": {"kernel": k}}, x), c) for c in layers]


def assert_fused_equals_plain(ours, plain, shape, kernel=(1,), act="tanh", addend=False):
    """A normalisation, an addend and an activation, then the layer, then its moments."""
    rows = (shape[0], shape[-1])
    inputs = {"x": shape, "factor": rows, "offset": rows, "addend": shape, "kernel": kernel}
    inputs = {name: normal(seed, *shape) for seed, (name, shape) in enumerate(inputs.items())}

    def fused(inputs):
        with fusion.fusing():
            x = rescale(inputs["x"], inputs["factor"], inputs["offset"])
            x = fusion.add(x, inputs["addend"]) if addend else x
            y = ours(fusion.activate(ACTIVATIONS[act], x), inputs["kernel"])
            return y, *channel_moments(y)

    def stepwise(inputs):
        x = inputs["x"] * inputs["factor"][:, None, None] + inputs["offset"][:, None, None]
        y = plain(ACTIVATIONS[act](x + addend * inputs["addend"]), inputs["kernel"])
        return y, y.mean((1, 2)), (y**2).mean((1, 2))

    compiled = jax.jit(partial(with_gradients, fused)).lower(inputs).compile()
    assert calls_kernels(compiled) == 2
    assert_close(compiled(inputs), jax.jit(partial(with_gradients, stepwise))(inputs), 3e-5)


@pytest.mark.parametrize("seed", range(SHAPES))
def test_random_layers(seed):
    random = np.random.default_rng(seed)

    def pick(*choices):
        return choices[random.integers(len(choices))]

    channels, features = (pick(1, 3, 8, 13, 16, 24, 37, 70, 128) for _ in range(2))
    shape = (pick(1, 1, 2, 3, 7), pick(*range(5, 21)), pick(*range(5, 21)), channels)
    options = {"padding": [(pick(0, 1, 1, 3), pick(0, 1, 1, 2)) for _ in range(2)]}
    moves = {"strides": (pick(1, 2, 4), pick(1, 2, 3)), "kernel_dilation": (pick(1, 2), pick(1, 2))}
    window, inputs = (3, 3), channels
    match seed % 6:
        case 0 | 1:
            layers = convolutions(features, window, **options)
        case 2:
            window = pick(1, 2, 3), pick(1, 2, 3)
            layers = convolutions(features, window, **options, **moves)
        case 3:
            layers = convolutions(features, window := (1, 1))
        case 4:
            features, inputs, options = channels, 1, options | pick({}, moves)
            layers = convolutions(features, window, feature_group_count=channels, **options)
        case _:
            layers = pick(
                (lambda x, _: fa.max_pool(x), plain_pool),
                (lambda x, _: fusion.stored(x), lambda x, _: x),
            )
    # Where an activation levels off, rounding would decide which pixel is the largest.
    act = pick("relu", "leaky_relu") if layers[1] is plain_pool else pick(*ACTIVATIONS)
    assert_fused_equals_plain(*layers, shape, (*window, inputs, features), act, pick(False, True))


@pytest.mark.parametrize(
    ("shape", "window", "features"),
    [
        ((1, 70, 67, 9), (3, 3), 20),  # The threads share one image, in several bands.
        ((3, 33, 35, 66), (3, 3), 65),  # Bands, parts, and panels that are not full.
        ((3, 4, 4, 200), (3, 3), 130),  # The kernel is larger than the images.
        ((70, 2, 2, 130), (3, 3), 200),  # So it is here, but in two chunks.
        ((67, 9, 9, 5), (1, 1), 7),  # The most parts, of unequal size.
        ((2, 1, 1, 16), (5, 5), 4),  # Most of the window is padding.
    ],
)
def test_each_way_of_dividing_the_work(shape, window, features):
    kernel = (*window, shape[-1], features)
    assert_fused_equals_plain(*convolutions(features, window), shape, kernel)


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations_and_slopes_over_their_whole_range(name):
    def fused(x):
        with fusion.fusing():
            return fusion.stored(fusion.activate(ACTIVATIONS[name], x))

    assert_right_at_every_magnitude(name, fused, value_error=1e-10)


def test_an_activation_that_the_kernels_lack_runs_in_jax(monkeypatch):
    monkeypatch.setitem(ACTIVATIONS, "sine", jnp.sin)
    with fusion.fusing():
        y = fa.max_pool(fusion.activate(ACTIVATIONS["sine"], x := jnp.array(normal(0, 1, 2, 2, 3))))
    assert_close(y, np.sin(x).max((1, 2), keepdims=True), 1e-6)


@pytest.mark.parametrize(("rows", "inputs", "features"), [(1, 700, 10), (10, 3001, 129)])
def test_a_dense_layer(rows, inputs, features):
    arrays = normal(0, rows, inputs), normal(1, inputs, features)
    ours = jax.jit(partial(with_gradients, lambda a: tuned_dense(*a, (((1,), (0,)), ((), ())))))
    assert calls_kernels(ours.lower(arrays).compile()) == 2
    assert_close(ours(arrays), with_gradients(lambda a: a[0] @ a[1], arrays), 3e-5)


@pytest.mark.parametrize("window", [(3, 3), (1, 1), (2, 2)])
@pytest.mark.parametrize("poisoned", ["images", "kernel"])
def test_a_nan_stays_in_its_client(window, poisoned):
    ours, _ = convolutions(11, window)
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
import hashlib, os, jax
from tests.nn.test_native import convolutions, normal, with_gradients
digest = hashlib.sha256()
for shape, groups in (((37, 12, 12, 24), 1), ((3, 4, 4, 200), 1), ((37, 6, 6, 24), 24)):
    ours, _ = convolutions(shape[-1], (3, 3), feature_group_count=groups)
    arrays = normal(0, *shape), normal(1, 3, 3, shape[-1] // groups, shape[-1])
    for leaf in jax.tree.leaves(jax.jit(lambda a: with_gradients(lambda a: ours(*a), a))(arrays)):
        digest.update(leaf.tobytes())
tasks = [open(f"/proc/self/task/{task}/comm").read() for task in os.listdir("/proc/self/task")]
print(sum("Eigen" in name for name in tasks), digest.hexdigest())
"""

    def run(threads):
        settings = os.environ | {"PJRT_NPROC": threads, "FEDJAX_ACT_KERNELS": "compiled"}
        command = [sys.executable, "-c", program]
        return subprocess.check_output(command, env=settings, text=True).split()

    (few, first), (many, second) = run("1"), run("7")
    assert int(few) < 7 <= int(many)
    assert first == second
