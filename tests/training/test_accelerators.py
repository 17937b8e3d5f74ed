"""What can be checked of a GPU's or TPU's round without one."""

import re
from dataclasses import replace

import jax
import pytest
from jax.sharding import Mesh

from fedjax_act.config.parts.data import load_data
from fedjax_act.config.presets import PRESETS
from fedjax_act.training.experiment import build_experiment


def shapes(operation, module):
    """Of the results of each such operation."""
    found = re.findall(rf'"stablehlo\.{operation}".*?\) -> tensor<([\dx]*)', module, re.DOTALL)
    return sorted(tuple(int(size) for size in text.split("x") if size) for text in found)


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
@pytest.mark.parametrize(
    "options",
    [{"precision": "bfloat16", "norm": "bn"}, {"norm": "npn", "algorithm": "fedprox"}],
    ids=["bn", "npn"],
)
def test_the_round_lowers_with_no_callback_and_only_the_aggregations_collectives(
    stripes, platform, options
):
    options = {"dataset": str(stripes), "model": "convnet3", "width": 8, **options}
    config = replace(PRESETS["quick"], client_chunk=5, crop_padding=1, flip=True, **options)
    experiment = build_experiment(config, load_data(config), Mesh(jax.devices()[:1], "clients"))
    arguments = experiment.inputs, experiment.dataset.train
    state = jax.eval_shape(experiment.initial_state, jax.random.key(0), *arguments)
    leaves, structure = jax.tree.flatten((state, *arguments))
    flat = jax.jit(lambda *leaves: jax.tree.leaves(experiment.round(*structure.unflatten(leaves))))
    module = jax.export.export(flat, platforms=[platform])(*leaves).mlir_module()

    operations = set(re.findall(r"stablehlo\.(\w+)", module))
    assert "convolution" in operations
    assert "optimization_barrier" not in operations  # The CPU's paths have them.
    assert not operations & {"infeed", "outfeed", "send", "recv"}
    assert not re.search(r"custom_call @\S*callback", module)
    collectives = {name for name in operations if re.match("all_|collective_|reduce_scatter", name)}
    assert collectives == {"all_reduce", "all_gather"}
    # Each variable's update; each client's loss, its weight and its finiteness.
    variables = [leaf.shape for leaf in jax.tree.leaves(state.variables)]
    assert shapes("all_reduce", module) == sorted(variables)
    assert shapes("all_gather", module) == [(1, 5)] * 3


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
@pytest.mark.parametrize(
    "options",
    [{"algorithm": "fedbuff", "buffer": 4}, {"selection": "oort", "late": "partial"}],
    ids=["fedbuff", "oort"],
)
def test_a_scheduled_round_lowers_with_no_callback(stripes, platform, options):
    options = {"dataset": str(stripes), "model": "linear", "timing": "lognormal:1", **options}
    config = replace(PRESETS["quick"], client_chunk=2, deadline=2, **options)
    experiment = build_experiment(config, load_data(config), Mesh(jax.devices()[:1], "clients"))

    def start_and_round(inputs, data):
        state = experiment.initial_state(jax.random.key(0), inputs, data)
        return experiment.round(state, inputs, data)[0].schedule

    traced = jax.jit(start_and_round).trace(experiment.inputs, experiment.dataset.train)
    module = traced.lower(lowering_platforms=(platform,)).as_text()
    assert "stablehlo.all_reduce" in module
    assert not re.search(r"custom_call @\S*callback", module)
