"""Rounds as XLA compiles them for an H100. That needs no GPU, but `.ci/h100`'s packages."""

import os
import re
from collections import Counter
from dataclasses import replace
from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import topologies
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import fedjax_act as fa
from fedjax_act.config.config import Config
from fedjax_act.nn.kernels.build import kernel_choice
from fedjax_act.training.experiment import build_experiment
from fedjax_act.training.feeds import PlacedRun, side_by_side
from fedjax_act.training.measured import COMMAND_BUFFERS
from fedjax_act.training.tuning import compiler_options, fit_of, shrink, tune

pytestmark = pytest.mark.skipif(
    "FEDJAX_ACT_TEST_H100" not in os.environ, reason="needs the CUDA compiler: run .ci/h100"
)

H100_SXM = {
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "registers_per_block_limit": 2**16,
    "registers_per_core_limit": 2**16,
    "shared_memory_per_block": 48 * 1024,
    "shared_memory_per_block_optin": 227 * 1024,
    "shared_memory_per_core": 228 * 1024,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 2**16 - 1,
    "block_dim_limit_z": 2**16 - 1,
    "l2_cache_size": 50 * 2**20,
    "device_memory_size": 80 * 10**9,
    "memory_bandwidth": 3350 * 10**9,
    "cuda_compute_capability": "{major: 9}",
}
TARGET = (
    f"gpu_device_info {{{' '.join(f'{name}: {value}' for name, value in H100_SXM.items())}}} "
    "platform_name: 'CUDA' dnn_version_info {major: 9 minor: 22} runtime_version {major: 13}"
)


@pytest.fixture(autouse=True)
def as_a_user_has_it():
    usual = {
        "jax_disable_most_optimizations": False,
        "jax_default_matmul_precision": None,
        "jax_enable_compilation_cache": False,
    }
    before = {name: jax.config.values[name] for name in usual}
    for name, value in usual.items():
        jax.config.update(name, value)
    with kernel_choice("jax"):  # As wherever JAX has found a GPU.
        yield
    for name, value in before.items():
        jax.config.update(name, value)


def h100s(count):
    jax.devices()  # This finds the plugin.
    found = topologies.get_topology_desc("h", "cuda", target_config=TARGET, topology=f"1x1x{count}")
    return Mesh(found.devices, ("clients",))


def compiled_for(mesh, function, *arguments, **options):
    sharding = NamedSharding(mesh, PartitionSpec())
    shapes = jax.tree.map(
        lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding),
        jax.eval_shape(lambda *given: given, *arguments),
    )
    return jax.jit(function).lower(*shapes).compile({"xla_gpu_autotune_level": 0} | options)


def on_a_gpu(function, *arguments):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(jax, "default_backend", lambda: "gpu")
        return function(*arguments)


def cifar_run(devices=1, tuning=None, **options):
    """With the settings that a GPU gets."""

    def blank(count):
        return {"x": np.zeros((count, 32, 32, 3), np.uint8), "y": np.arange(count) % 10}

    dataset = fa.Dataset(train=blank(50_000), test=blank(10), class_names=tuple("0123456789"))
    mesh = h100s(devices) if devices > 1 else None
    experiment = build_experiment(Config(**options), dataset, mesh)
    chosen = on_a_gpu(tune, experiment.parts, dataset, experiment.cost, experiment.traits, devices)
    return replace(experiment, given_tuning=replace(chosen, **tuning or {}))


def compiled_round(experiment, runs=1, whole=False):
    """Unless `whole`, it stops before fusing and writing kernels, which is most of the time."""
    inputs, data = experiment.inputs, experiment.dataset.train
    state = jax.eval_shape(experiment.initial_state, jax.random.key(0), inputs, data)
    round, mesh = partial(side_by_side, experiment.round), experiment.mesh or h100s(1)
    options = on_a_gpu(compiler_options, experiment.tuning)
    options["xla_early_exit_with_layouts"] = not (
        whole or os.environ["FEDJAX_ACT_TEST_H100"] == "whole"
    )
    return compiled_for(mesh, round, [PlacedRun(state, inputs)] * runs, data, **options)


def cudnn_calls(compiled):
    """How many of each kind and window. XLA may fuse a bias into a forward call."""
    pattern = r'window=\{size=(\w+).*custom_call_target="__cudnn\$conv(?:BiasActivation)?(\w+)"'
    return Counter((kind, size) for size, kind in re.findall(pattern, compiled.as_text()))


def host_waits(compiled):
    """The loops of unknown length, and the branches."""
    lines = compiled.as_text().splitlines()
    loops = [line for line in lines if " while(" in line]
    assert loops
    unknown = [line for line in loops if "known_trip_count" not in line]
    return unknown + [line for line in lines if " conditional(" in line]


def kernel_gradients(calls):
    return {size: count for (kind, size), count in calls.items() if kind == "BackwardFilter"}


@pytest.mark.parametrize(
    ("runs", "devices", "clip_norm"), [(1, 1, 0), (1, 1, 2), (2, 1, 0), (2, 4, 0)]
)
def test_the_papers_round(runs, devices, clip_norm):
    experiment = cifar_run(devices, act="tanh", precision="bfloat16", clip_norm=clip_norm)
    assert experiment.tuning.client_chunk == 20 // devices
    compiled = compiled_round(experiment, runs, whole=True)
    # XLA runs a grouped convolution's input gradient as a forward call, with the kernel reversed.
    assert cudnn_calls(compiled) == {("Forward", "3x3"): 4 + 3, ("BackwardFilter", "3x3"): 4}
    assert host_waits(compiled) == []
    assert compiled.memory_analysis().temp_size_in_bytes < runs * 2e9


class Usual(nn.Module):
    classes: int

    @nn.compact
    def __call__(self, x):
        x = nn.relu(nn.Conv(16, (5, 5), strides=2)(x))
        x = nn.relu(nn.Conv(16, (3, 3), feature_group_count=16)(x))
        x = nn.max_pool(nn.Conv(32, (1, 1))(x), (2, 2), (2, 2))
        return nn.Dense(self.classes)(x.mean((1, 2)))


@pytest.mark.parametrize("runs", [1, 2])
@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"model": "convnet3", "norm": "npn", "algorithm": "fednova"}, {"3x3": 3}),
        ({"model": "resnet20"}, {"3x3": 19}),
        ({"model": "mobilenetv2"}, {"3x3": 18, "1x1": 34}),
        ({"model": "vgg16", "width": 16}, {"3x3": 10}),  # On 2x2 images, it is a matrix product.
        ({"model": "lenet", "micro_batch_size": 16, "algorithm": "scaffold"}, {"5x5": 2}),
        ({"model": f"{__file__}:Usual"}, {"5x5": 1, "3x3": 1, "1x1": 1}),
    ],
    ids=lambda value: value.get("model", "").rpartition(":")[2],
)
def test_each_family(options, expected, runs):
    compiled = compiled_round(cifar_run(participation=0.04, **options), runs)
    calls = cudnn_calls(compiled)
    assert kernel_gradients(calls) == expected
    assert {size for _, size in calls} == set(expected)
    assert host_waits(compiled) == []


def test_the_clients_of_an_asynchronous_round_train_side_by_side():
    run = cifar_run(model="convnet3", algorithm="fedbuff", concurrency=8, buffer=4)
    assert kernel_gradients(cudnn_calls(compiled_round(run, 1))) == {"3x3": 3}


def test_what_these_tests_look_for_shows_where_it_is_present():
    def loss(kernel, x):
        return (
            nn.Conv(8, (3, 3), use_bias=False).apply({"params": {"kernel": kernel}}, x) ** 2
        ).sum()

    arrays = jnp.zeros((4, 3, 3, 8, 8)), jnp.zeros((4, 2, 32, 32, 8))
    assert ("Forward", "32x32") in cudnn_calls(
        compiled_for(h100s(1), jax.vmap(jax.grad(loss)), *arrays)
    )
    assert host_waits(compiled_round(cifar_run(width=8, partition="quantity")))


@pytest.mark.parametrize(
    ("convolution", "expected"),
    [
        ("separate", {"Forward": 2 * 4, "BackwardInput": 2 * 3, "BackwardFilter": 2 * 4}),
        ("products", {}),
    ],
)
@pytest.mark.parametrize("buffers", COMMAND_BUFFERS)
def test_the_alternatives_that_bench_times(convolution, expected, buffers):
    tuning = {"convolution": convolution, "command_buffers": buffers}
    compiled = compiled_round(cifar_run(tuning=tuning, width=16, participation=0.02))
    assert {kind: count for (kind, _), count in cudnn_calls(compiled).items()} == expected


def test_true_float32_reaches_every_product():
    def precisions(**options):
        text = compiled_round(cifar_run(width=16, participation=0.02, **options)).as_text()
        lines = [
            line for line in text.splitlines() if re.search(r'"__cudnn\$|"__cublas| dot\(', line)
        ]
        return {"highest" in line.lower() for line in lines}

    assert (precisions(), precisions(matmul_precision="highest")) == ({False}, {True})


def test_on_a_small_gpu_the_chunk_shrinks_until_the_round_fits():
    experiment, memory, chunks = cifar_run(), 2 * 10**9, []
    while (
        fit := fit_of(compiled := compiled_round(experiment, whole=True), 180 * 10**6, memory)
    ).runs < 1:
        chunks.append(experiment.tuning.client_chunk)
        tuning, _ = shrink(experiment.config, experiment.tuning, 1, None, fit)
        experiment = replace(experiment, given_tuning=tuning)
    assert chunks == [20]
    assert memory / 4 < compiled.memory_analysis().temp_size_in_bytes < memory
