"""Plain Flax and JAX under `accelerated`, against the same code as XLA runs it."""

from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax import lax

import fedjax_act as fa
from fedjax_act.nn.activations import ACTIVATIONS
from fedjax_act.nn.kernels.build import kernel_choice
from tests.arrays import assert_close, calls_kernels, needs_kernels, normal

pytestmark = needs_kernels
MASK = np.array([True, True, False])[:, None, None, None]


@pytest.fixture(autouse=True)
def compiled():
    with kernel_choice("compiled"):
        yield


def with_gradients(function, *arrays):
    outputs, pull_back = jax.vjp(function, *arrays)
    return outputs, pull_back(jax.tree.map(lambda y: normal(y.size, *y.shape), outputs))


def checked(function, *arrays, tolerance=1e-4):
    """Returns the accelerated program, once its values and gradients have been compared."""
    fast = jax.jit(partial(with_gradients, fa.accelerated(function))).lower(*arrays).compile()
    expected = jax.jit(partial(with_gradients, function))(*arrays)
    for ours, theirs in zip(fast(*arrays), expected, strict=True):
        assert jax.tree.map(jnp.shape, ours) == jax.tree.map(jnp.shape, theirs)
        flat = (
            np.concatenate(list(map(np.ravel, jax.tree.leaves(each)))) for each in (ours, theirs)
        )
        assert_close(*flat, tolerance)
    return fast


def passes_of_xla(program, maps="7,9,8]"):
    """Returns the operations of XLA's own that read or write such maps, but for sums of two."""
    lines = [line.partition(" metadata=")[0] for line in program.as_text().splitlines()]
    assert any(maps in line for line in lines)
    slow = (" reduce(", " reduce-window(", " select(", " multiply(", " convolution(", " maximum(")
    return [line for line in lines if maps in line and any(name in line for name in slow)]


def conv(x, kernel):
    return lax.conv_general_dilated(x, kernel, (1, 1), "SAME", None, None, ("NHWC", "HWIO", "NHWC"))


def between_convolutions(steps):
    arrays = normal(0, 3, 7, 9, 8), normal(1, 3, 3, 8, 8) / 8, normal(2, 1, 1, 1, 8)
    return checked(lambda x, k, bias: conv(steps(conv(x, k) + bias), k), *arrays)


def as_function(layer, **arguments):
    def apply(x):
        shapes = jax.eval_shape(layer.init, jax.random.key(0), x)
        variables = jax.tree.map(lambda each: 1 + normal(3, *each.shape) ** 2, shapes)
        return layer.apply(variables, x, mutable=True, **arguments)[0]

    return apply


@pytest.mark.quick
@pytest.mark.parametrize(
    "act", [*ACTIVATIONS.values(), nn.gelu, nn.relu6], ids=[*ACTIVATIONS, "flax's gelu", "relu6"]
)
def test_an_activation_costs_no_pass(act):
    x, kernel = normal(0, 3, 7, 9, 8), normal(1, 1, 1, 8, 8)
    program = checked(lambda x, k: conv(act(conv(x, k)), k), x, kernel)
    assert (calls_kernels(program), passes_of_xla(program)) == (4, [])


NORMS = {
    "batch": as_function(nn.BatchNorm(False)),
    "masked batch": as_function(nn.BatchNorm(False), mask=MASK),
    "running batch": as_function(nn.BatchNorm(True)),
    "group": as_function(nn.GroupNorm(2)),
    "instance": as_function(nn.InstanceNorm()),
    "layer": as_function(nn.LayerNorm(reduction_axes=(1, 2, 3))),
    "by hand": lambda x: x / jnp.sqrt((x * x).reshape(3, -1, 8).mean(1))[:, None, None],
}


@pytest.mark.parametrize("name", NORMS)
def test_a_normalisation_costs_no_pass(name):
    program = between_convolutions(lambda x: nn.relu(NORMS[name](x)))
    assert (calls_kernels(program), passes_of_xla(program)) == (4, [])


def straight_through(x):
    relu = jax.custom_jvp(jax.nn.relu)
    relu.defjvps(lambda tangent, *_: tangent)
    return relu(x)


LOOKALIKES = {
    "another gradient": straight_through,
    "another slope": partial(nn.leaky_relu, negative_slope=0.2),
    "two arguments": lambda x: jnp.where(x >= 0, x, 0.01 * jnp.sin(x)),
    "exact gelu": partial(nn.gelu, approximate=False),
    "over channels": as_function(nn.LayerNorm()),
    "over rows": lambda x: x - x.mean((0, 1), keepdims=True),
    "pixels with channels": lambda x: x * x.reshape(3, 8, -1).mean(2)[:, None, None],
    "masked pixels": lambda x: (
        x - x.mean((0, 1, 2), keepdims=True, where=np.arange(9)[None, None, :, None] < 4)
    ),
    "mask of ones": lambda x: x * jnp.where(MASK, x, 1).mean((1, 2), keepdims=True),
    "fourth power": lambda x: x / jnp.square(x**2).mean((1, 2), keepdims=True),
    "from the left": lambda x: 1 - 2 / (3 + jnp.tanh(x)),
    "stopped": lambda x: x - lax.stop_gradient(x).mean((0, 1, 2), keepdims=True),
}


@pytest.mark.parametrize("name", LOOKALIKES)
def test_what_only_looks_like_a_fused_step_keeps_its_meaning(name):
    between_convolutions(LOOKALIKES[name])


@pytest.mark.quick
def test_a_two_pass_variance_keeps_its_precision():
    x, kernel = normal(0, 3, 7, 9, 8) + 1000, np.eye(8, dtype=np.float32)[None, None]
    variance = fa.accelerated(lambda x: conv(x, kernel).var((0, 1, 2)))(x)
    np.testing.assert_allclose(variance, np.float64(x).var((0, 1, 2)), rtol=1e-3)


@pytest.mark.quick
def test_a_nan_in_the_padding_enters_no_statistic():
    x, kernel = normal(0, 3, 7, 9, 8), normal(1, 1, 1, 8, 8)
    x[2] = np.nan
    means = fa.accelerated(lambda x: conv(x, kernel).mean((0, 1, 2), where=MASK))(x)
    assert_close(means, (x[:2] @ kernel[0, 0]).mean((0, 1, 2)), 1e-5)


@pytest.mark.parametrize("seed", range(8))
def test_random_networks_in_either_layout(seed):
    first = seed % 2 == 1
    pixels, numbers = ((2, 3), "NCHW") if first else ((1, 2), "NHWC")

    def network(x, kernel, by_channel):
        random = np.random.default_rng(seed)
        by_channel = by_channel.reshape((1, 5, 1, 1) if first else (1, 1, 1, 5))
        window = (1, 1, 3, 2) if first else (1, 3, 2, 1)
        layout = (numbers, "HWIO", numbers)
        steps = [
            lambda x, _: lax.conv_general_dilated(x, kernel, (1, 1), "SAME", None, None, layout),
            lambda x, _: x * by_channel + 1,
            lambda x, _: (by_channel + x) / 2,
            lambda x, _: jnp.tanh(x),
            lambda x, _: nn.swish(x),
            lambda x, y: x + y,
            lambda x, y: x * nn.sigmoid(y.mean(pixels, keepdims=True)),
            lambda x, y: x / jnp.sqrt(1 + (y**2).mean((0, *pixels), keepdims=True)),
            lambda x, _: x - x.mean(pixels, keepdims=True),
            lambda x, _: lax.reduce_window(x, 0.0, lax.add, window, (1,) * 4, "SAME") / 6,
        ]
        maps = [steps[0](x, x)]
        for _ in range(12):
            other = maps[random.integers(len(maps))]
            maps.append(steps[random.integers(len(steps))](maps[-1], other))
        return maps[-1], maps[random.integers(len(maps))]

    x = normal(0, 3, 5, 6, 7) if first else normal(0, 3, 6, 7, 5)
    assert calls_kernels(checked(network, x, normal(1, 3, 3, 5, 5) / 6, normal(2, 5)))


@pytest.mark.parametrize("path", ["compiled", "jax"])
@pytest.mark.parametrize(
    ("window", "strides", "padding"),
    [((3, 3), (2, 2), "SAME"), ((2, 3), (2, 3), "SAME"), ((3, 2), (1, 4), "VALID")],
)
def test_flaxs_pools_also_at_ties(path, window, strides, padding):
    x = np.float32(np.random.default_rng(0).integers(-3, 0, size=(2, 7, 8, 5)))

    def pools(x):
        return [pool(x, window, strides, padding) for pool in (nn.max_pool, nn.avg_pool)]

    with kernel_choice(path):
        assert calls_kernels(checked(pools, x)) == (4 if path == "compiled" else 0)


def test_layers_inside_loops_and_branches():
    def network(x, kernel):
        block = jax.checkpoint(lambda x: jnp.tanh(conv(x, kernel)) * np.arange(8)[None, None, None])
        x, _ = lax.scan(lambda x, _: (jax.jit(block)(x), None), x, length=2)
        return lax.cond(x.sum() > 0, block, lambda x: -block(x), x)

    program = checked(network, normal(0, 3, 7, 9, 8), normal(1, 3, 3, 8, 8) / 30)
    assert " convolution(" not in program.as_text()


class Block(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.first, self.second = (nnx.Conv(8, 8, (3, 3), rngs=rngs) for _ in range(2))
        self.norm = nnx.BatchNorm(8, rngs=rngs)

    def __call__(self, x):
        x = self.second(nnx.relu(self.norm(self.first(x))))
        return nnx.max_pool(nnx.relu(x), (2, 2), (2, 2)).mean((1, 2))


def own_loss(variables, key, batch, mask):
    params = variables["params"]
    x = nn.relu(conv(batch["x"], params["kernel"]) + params["bias"])
    return nn.max_pool(x, (2, 2), (2, 2)).mean((1, 2, 3)).mean(where=mask)


@pytest.mark.parametrize("style", ["nnx", "own loss"])
def test_a_round_is_fused_without_being_asked(style):
    data = {"x": normal(0, 6, 7, 9, 8), "y": np.arange(6)}
    loss, variables = (
        own_loss,
        {"params": {"kernel": normal(1, 3, 3, 8, 8), "bias": normal(2, 1, 1, 1, 8)}},
    )
    if style == "nnx":
        loss = fa.classifier(Block())
        variables = fa.initialize(Block(), jax.random.key(0), data["x"])
    algorithm = fa.fedavg(loss, optax.sgd(0.1), batch_size=3)
    state = jax.eval_shape(algorithm.init, jax.random.key(0), variables)
    cohort = fa.sample(jax.random.key(0), 0, fa.Clients.from_indices([range(3), range(3, 6)]), 2)
    program = jax.jit(algorithm.step).lower(state, data, cohort).compile()
    assert calls_kernels(program)
    assert passes_of_xla(program) == []
