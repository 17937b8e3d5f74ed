"""Whole models under each of JAX's transformations: the compiled kernels against plain JAX."""

from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fedjax_act as fa
from fedjax_act.nn.adapter import apply, initialize
from fedjax_act.nn.kernels.build import kernel_choice
from fedjax_act.nn.norms import BatchNorm, GroupNorm
from tests.arrays import assert_close, calls_kernels, needs_kernels, normal
from tests.runs import on_cpu_devices

pytestmark = needs_kernels


class Own(nn.Module):
    """Flax's layers and ours, with arrays that are read twice and a block under `remat`."""

    @nn.compact
    def __call__(self, x):
        x = nn.Conv(8, (3, 3), bias_init=nn.initializers.normal(1))(x)
        y = GroupNorm()(GroupNorm(groups=1)(x))
        y = nn.Conv(8, (3, 3), padding="CIRCULAR")(y) + nn.remat(nn.Conv)(8, (1, 1))(nn.gelu(x))
        return nn.Dense(3)(fa.max_pool(y).reshape(len(x), -1))


def summed(model, variables, params, x):
    rngs = {"noise": jax.random.key(0)}
    logits, _ = apply(model, variables | {"params": params}, x, train=True, mutable=True, rngs=rngs)
    return jnp.sin(logits).sum()


def prepared(model, side=6):
    x = normal(0, 3, side, side, 2)
    variables = jax.jit(partial(initialize, model))(jax.random.key(0), x)
    return partial(summed, model, variables), variables["params"], x


def on_both_paths(function, *arguments, tolerance=1e-4):
    """The compiled program, once its results have been checked."""
    programs, results = {}, {}
    for path in ("compiled", "jax"):
        with kernel_choice(path):
            programs[path] = jax.jit(function).lower(*arguments).compile()
        leaves = jax.tree.leaves(programs[path](*arguments))
        results[path] = np.concatenate([np.ravel(leaf) for leaf in leaves])
    assert calls_kernels(programs["jax"]) == 0
    assert_close(results["compiled"], results["jax"], tolerance)
    return programs["compiled"]


def stack(tree, count=2):
    return jax.tree.map(lambda leaf: np.stack([leaf * (1 + n / 4) for n in range(count)]), tree)


@pytest.mark.parametrize(
    ("model", "side", "layers"),
    [
        (fa.ConvNet(classes=3, depth=3, width=8, act=jnp.tanh), 6, 3 + 1),
        (fa.ConvNet(classes=3, depth=3, width=8, act=jnp.sin, norm=GroupNorm), 6, 3 + 3 + 1),
        (fa.ResNet(classes=3, depth=8, width=8, act=jax.nn.swish), 8, 7 + 4),
        (fa.VGG16(classes=3, width=2, act=jnp.tanh, norm=fa.normalization("npn")), 32, 13 + 5),
        (fa.MobileNetV2(classes=3, width=4, act=jnp.tanh, norm=None), 8, 52 + 10 + 1),
        (Own(), 6, 3 + 3 + 1),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_models_loss_and_gradient(model, side, layers):
    loss, params, x = prepared(model, side)
    program = on_both_paths(jax.value_and_grad(loss), params, x, tolerance=1e-3)
    assert calls_kernels(program) == 2 * layers + isinstance(model, Own)  # which repeats one


def test_normalisations_and_activations_cost_no_pass_of_their_own():
    loss, params, x = prepared(fa.ConvNet(classes=3, width=8, act=jnp.tanh, norm=BatchNorm), 10)
    with kernel_choice("compiled"):
        lines = jax.jit(jax.grad(loss)).lower(params, x).compile().as_text().splitlines()
    on_images = [line for line in lines if "10,10,8]" in line.partition(" metadata=")[0]]
    assert on_images
    assert [line for line in on_images if " fusion(" in line or " reduce(" in line] == []


def scanned(loss, params, x):
    def step(params, _):
        return jax.tree.map(lambda p, g: p - 0.01 * g, params, jax.grad(loss)(params, x)), None

    return jax.lax.scan(step, params, length=2)[0]


TRANSFORMATIONS = {
    "vmap of grad": lambda f, p, x: jax.vmap(jax.grad(f))(stack(p), stack(x)),
    "nested vmap": lambda f, p, x: jax.vmap(jax.vmap(jax.grad(f), (None, 0)), (0, None))(
        stack(p), stack(x, 3)
    ),
    "grad of vmap": lambda f, p, x: jax.grad(lambda p: jax.vmap(f, (None, 0))(p, stack(x)).sum())(
        p
    ),
    "vmap of the input's grad": lambda f, p, x: jax.vmap(jax.grad(f, 1), (None, 0))(p, stack(x)),
    "scan": scanned,
    "grad of scan": lambda f, p, x: jax.grad(lambda p: f(scanned(f, p, x), x))(p),
    "checkpoint": lambda f, p, x: jax.grad(jax.checkpoint(f))(p, x),
    "jvp": lambda f, p, x: jax.jvp(f, (p, x), (p, x)),
    "jacfwd": lambda f, p, x: jax.jacfwd(lambda by: f(p, by[0] * x + by[1]))(jnp.ones(2)),
    "jvp of grad": lambda f, p, x: jax.jvp(jax.grad(f), (p, x), (p, x)),
    "grad of jvp": lambda f, p, x: jax.grad(lambda q: jax.jvp(f, (q, x), (p, x))[1])(p),
}


@pytest.fixture(scope="module")
def small_model():
    class Small(fa.ConvNet):
        def features(self, x, conv):
            x = self.activate("first", conv("first", x, 8, size=1))
            return conv("second", x, 2).reshape(len(x), -1)

    loss, params, x = prepared(Small(classes=3, act=jnp.tanh, norm=partial(GroupNorm, 1)), 4)
    return loss, jax.device_get(params), x


@pytest.mark.parametrize("name", TRANSFORMATIONS)
def test_transformations(small_model, name):
    loss, params, x = small_model
    program = on_both_paths(
        lambda by: TRANSFORMATIONS[name](lambda p, x: loss(p, by * x), params, x), 1.0
    )
    assert calls_kernels(program)


def test_a_convolution_can_be_transposed():
    def convolve(x):
        kernel = {"params": {"kernel": normal(0, 3, 3, 8, 4)}}
        return fa.Conv(4, (3, 3), use_bias=False).apply(kernel, x)

    x, dy = normal(1, 2, 5, 5, 8), normal(2, 2, 5, 5, 4)
    with kernel_choice("compiled"):
        assert_close(jax.linear_transpose(convolve, x)(dy), jax.vjp(convolve, x)[1](dy), 3e-5)


def test_without_jit_and_without_leaks():
    loss, params, x = prepared(Own())
    with kernel_choice("compiled"):
        with jax.checking_leaks():
            expected = jax.jit(jax.grad(loss))(params, x)
        with jax.disable_jit():
            assert_close(jax.grad(loss)(params, x), expected, 1e-4)


def test_an_exported_function_needs_no_kernels(small_model):
    loss, *arguments = small_model
    with kernel_choice("compiled"):
        gradient = jax.jit(jax.grad(loss))
        expected = gradient(*arguments)
        exported = jax.export.export(gradient)(*arguments)
    assert "fedjax_act_layer" not in exported.mlir_module()
    assert_close(exported.call(*arguments), expected, 1e-4)


def test_on_a_mesh():
    on_cpu_devices("""
import jax, numpy as np
from jax.sharding import Mesh, PartitionSpec as P
from tests.nn.test_transformations import Own, assert_close, kernel_choice, prepared, stack
loss, params, x = prepared(Own())
mesh, gradient = Mesh(jax.devices(), ("d",)), jax.vmap(jax.grad(loss))
with kernel_choice("jax"):
    each = jax.jit(gradient)(stack(params), stack(x))
    shared = jax.jit(jax.grad(loss))(params, np.concatenate(stack(x)))
with kernel_choice("compiled"):
    apart = jax.shard_map(gradient, mesh=mesh, in_specs=P("d"), out_specs=P("d"))
    assert_close(jax.jit(apart)(stack(params), stack(x)), each, 1e-4)
    summed = jax.shard_map(jax.grad(loss), mesh=mesh, in_specs=(P(), P("d")), out_specs=P())
    assert_close(jax.jit(summed)(params, np.concatenate(stack(x))), shared, 1e-4)
""")
