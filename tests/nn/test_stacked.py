"""The accelerators' convolution, run on the CPU beside Flax's own."""

from contextlib import nullcontext
from functools import partial

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fedjax_act as fa
from fedjax_act.nn.conv.dispatch import convolution_method
from fedjax_act.nn.conv.stacked import METHODS
from tests.arrays import normal
from tests.runs import on_cpu_devices

pytestmark = pytest.mark.quick

close = partial(chex.assert_trees_all_close, rtol=1e-4, atol=1e-4)
LAYERS = {
    "plain": ((5, 6), (3, 3), {}),
    "strided": ((7, 6), (3, 3), {"strides": 2}),
    "1x1": ((4, 4), (1, 1), {"strides": (1, 2)}),
    "depthwise": ((5, 5), (3, 3), {"feature_group_count": 4, "strides": 2}),
    "smaller than its kernel": ((2, 2), (3, 3), {"feature_group_count": 2}),
    "dilated": ((6, 5), (2, 3), {"kernel_dilation": 2, "padding": ((1, 0), (-1, 2))}),
    "1-D, spread out": ((5,), (3,), {"input_dilation": 2, "padding": 1}),
}


def convolve(method, window, options, kernel, x):
    """Flax's own where `method` is None."""
    layer = (fa.Conv if method else nn.Conv)(8, window, use_bias=False, **options)
    with convolution_method(method) if method else nullcontext():
        return layer.apply({"params": {"kernel": kernel}}, x)


def value_and_gradients(*layer):
    return jax.value_and_grad(lambda *arrays: jnp.sin(convolve(*layer, *arrays)).sum(), (0, 1))


def arrays_for(name, *stack):
    image, window, options = LAYERS[name]
    inputs = 4 // options.get("feature_group_count", 1)
    return normal(0, *stack, *window, inputs, 8) / 4, normal(1, *stack, 2, *image, 4)


@pytest.mark.parametrize("name", LAYERS)
def test_under_two_vmaps_each_method_equals_each_client_alone(name):
    kernels, x = arrays_for(name, 2, 3)
    plain = jax.jit(value_and_gradients(None, *LAYERS[name][1:]))
    for method in METHODS:
        mapped = jax.vmap(jax.vmap(value_and_gradients(method, *LAYERS[name][1:])))
        together = jax.device_get(jax.jit(mapped)(kernels, x))
        for place in np.ndindex(2, 3):
            own = jax.tree.map(lambda leaf, place=place: leaf[place], together)
            close(own, plain(kernels[place], x[place]))


AXES = st.sampled_from([(0, None), (None, 0), (0, 0), (2, 1), (None, 3)])


@settings(max_examples=8)
@given(AXES, AXES, st.sampled_from(["strided", "depthwise"]))
def test_any_array_may_be_shared_or_mapped_along_any_axis(outer, inner, name):
    arrays = arrays_for(name)
    for axes in (inner, outer):
        arrays = [
            array if axis is None else np.stack([array, -array / 2], axis)
            for array, axis in zip(arrays, axes, strict=True)
        ]
    ours, plain = (
        jax.jit(jax.vmap(jax.vmap(value_and_gradients(method, *LAYERS[name][1:]), inner), outer))
        for method in ("grouped", None)
    )
    close(ours(*arrays), plain(*arrays))


def test_forward_mode_and_second_derivatives():
    arrays = arrays_for("strided", 2)

    def derivatives(method):
        gradients = jax.vmap(value_and_gradients(method, *LAYERS["strided"][1:]))
        twice = jax.grad(lambda *a: sum((g**2).sum() for g in gradients(*a)[1]), (0, 1))
        return jax.jit(lambda *a: (jax.jvp(gradients, a, a), twice(*a)))(*arrays)

    chex.assert_trees_all_close(derivatives("grouped"), derivatives(None), rtol=1e-3, atol=1e-3)


def test_on_a_mesh():
    on_cpu_devices("""
import chex, jax, jax.numpy as jnp, numpy as np, optax
from jax.sharding import PartitionSpec as P
import fedjax_act as fa
from tests.nn.test_stacked import LAYERS, arrays_for, close, value_and_gradients
mesh = jax.sharding.Mesh(jax.devices(), "clients")

# The user's own shard_map, in which a shared kernel's gradient is summed over devices.
def spread(method):
    gradients = lambda *arrays: value_and_gradients(method, *LAYERS["plain"][1:])(*arrays)[1]
    specs = P(), P("clients")
    return jax.jit(jax.shard_map(gradients, mesh=mesh, in_specs=specs, out_specs=specs))
close(spread("grouped")(*arrays_for("plain")), spread(None)(*arrays_for("plain")))

# Runs that differ in their rate alone, with clients side by side on each device.
key, model = jax.random.key(0), fa.ConvNet(classes=2, depth=3, width=2, act=jnp.tanh)
data = {"x": jax.random.normal(key, (16, 3, 3, 1)), "y": jnp.arange(16) % 2}
cohort = fa.iid_split(key, data["y"], clients=4).cohort([0, 1, 2, 3])
start = model.init(key, data["x"])
def run(rate, **options):
    algorithm = fa.fedavg(fa.classifier(model), optax.sgd(rate), batch_size=2, **options)
    return algorithm.step(algorithm.init(key, start), data, cohort)[0].variables
rates = jnp.array([0.1, 0.5])
together = jax.jit(jax.vmap(lambda rate: run(rate, mesh=mesh, client_chunk=2)))(rates)
chex.assert_trees_all_close(together, jax.lax.map(run, rates), atol=1e-6)
""")
