"""Weights that come in by --init, stay still by --freeze, and leave by export."""

import subprocess
import sys

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import safetensors.numpy

import fedjax_act as fa
from fedjax_act.cli.main import execute
from fedjax_act.config.presets import preset_config
from fedjax_act.storage.weights import by_name
from fedjax_act.training.experiment import build_experiment
from tests import quadratics as q
from tests.runs import read


@pytest.fixture(scope="module")
def options(stripes):
    return {"preset": "quick", "dataset": stripes, "model": "mlp", "width": 4, "norm": "bn"}


@pytest.fixture(scope="module")
def trained(options, tmp_path_factory):
    run = fa.run(**options, rounds=2, out=tmp_path_factory.mktemp("trained"), quiet=True)
    assert execute(["export", str(run.folder)]) == 0
    return run


def test_an_export_gives_the_runs_scores_without_this_package(trained, stripes):
    program = f"""
import sys
sys.modules.update(fedjax_act=None, flax=None, optax=None)
import jax, numpy as np
file = open({str(trained.folder / "export/model.jaxexport")!r}, "rb")
model = jax.export.deserialize(file.read())
data = np.load({str(stripes)!r})
logits = np.concatenate([model.call(x) for x in np.split(data["x_test"][..., None], [1, 8])])
print(-jax.nn.log_softmax(logits)[np.arange(50), data["y_test"]].mean())
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert float(result.stdout) == pytest.approx(trained.metrics[-1]["test_loss"], rel=1e-5)
    about = read(trained.folder / "export", "model.json")
    assert (about["class_names"], about["input"]["shape"]) == (
        ["top", "middle", "bottom"],
        [3, 3, 1],
    )
    saved = safetensors.numpy.load_file(trained.folder / "export/model.safetensors")
    chex.assert_trees_all_equal(saved, by_name(trained.variables))
    assert execute(["export", str(trained.folder)]) == 2


@pytest.mark.parametrize("source", ["", "export/model.safetensors"])
def test_frozen_layers_keep_the_given_weights_and_are_not_sent(source, trained, options, tmp_path):
    more = {"init": trained.folder / source, "freeze": "dense*", "algorithm": "scaffold"}
    run = fa.run(**options, **more, rounds=1, out=tmp_path, quiet=True)
    for layer, params in run.variables["params"].items():
        same = jax.tree.map(np.array_equal, params, trained.variables["params"][layer])
        assert set(jax.tree.leaves(same)) == {layer != "head"}
    head, statistics = 4 * 3 + 3, 2 * 2 * 4
    assert run.metrics[0]["bytes_up"] == 5 * 4 * (2 * head + statistics)
    assert "init" in read(tmp_path, "config.json")["checksums"]


def test_a_head_for_other_classes_starts_afresh_and_all_else_is_refused(trained, options, capsys):
    other = np.zeros((40, 3, 3), np.uint8), np.arange(40) % 2
    fa.run(**options | {"dataset": other}, init=trained.folder, dry_run=True)
    assert "its head is for 3 classes, so head starts afresh" in capsys.readouterr().out
    for changes, message in (
        ({"width": 5}, r"dense1_norm/mean is \(4,\), and the model's \(5,\)"),
        ({"norm": "none"}, "the model has no batch_stats/dense1_norm/mean"),
        ({"model_args": {"depth": 3}}, "it lacks .*dense3"),
        ({"init": trained.folder / "config.json"}, "not in the safetensors format"),
        ({"freeze": "conv1"}, "no parameter fits 'conv1'. The layers are dense1,"),
        ({"freeze": "*"}, "nothing would train"),
    ):
        with pytest.raises(fa.InputError, match=message):
            fa.run(**{"init": trained.folder} | options | changes, dry_run=True)


@pytest.mark.quick
def test_freezing_is_a_step_of_zero_without_its_state():
    labels = {"dense": "still", "norm": "moves"}
    masked = optax.partition({"still": optax.set_to_zero(), "moves": optax.adam(0.1)}, labels)
    expected = q.scanned(fa.fedavg(q.loss, masked, batch_size=2, keep_momentum=True))
    frozen = q.scanned(
        fa.fedavg(q.loss, optax.adam(0.1), batch_size=2, keep_momentum=True, freeze="!norm")
    )
    chex.assert_trees_all_close(frozen.variables, expected.variables, atol=1e-6)
    assert list(frozen.client_optimizer_state[0].mu) == ["norm"]


def torch_resnet18(weights, x):
    """PyTorch's forward pass by its own conventions, on [images, channels, height, width]."""

    def conv(name, norm, x, stride):
        kernel = weights[f"{name}.weight"]
        x = jax.lax.conv_with_general_padding(
            x, kernel, (stride,) * 2, [(kernel.shape[-1] // 2,) * 2] * 2, None, None
        )
        mean, var, scale, bias = (
            weights[f"{norm}.{n}"][None, :, None, None]
            for n in ("running_mean", "running_var", "weight", "bias")
        )
        return (x - mean) / jnp.sqrt(var + 1e-5) * scale + bias

    x = jax.nn.relu(conv("conv1", "bn1", x, 2))
    x = jax.lax.reduce_window(
        x, -jnp.inf, jax.lax.max, (1, 1, 3, 3), (1, 1, 2, 2), [(0, 0)] * 2 + [(1, 1)] * 2
    )
    for name in (f"layer{stage}.{block}" for stage in range(1, 5) for block in range(2)):
        halves = f"{name}.downsample.0.weight" in weights
        y = jax.nn.relu(conv(f"{name}.conv1", f"{name}.bn1", x, 1 + halves))
        skip = conv(f"{name}.downsample.0", f"{name}.downsample.1", x, 2) if halves else x
        x = jax.nn.relu(conv(f"{name}.conv2", f"{name}.bn2", y, 1) + skip)
    return x.mean((2, 3)) @ weights["fc.weight"].T + weights["fc.bias"][None]


def test_resnet18_loads_weights_in_pytorchs_form(tmp_path):
    random, weights = np.random.default_rng(0), {}

    def add(name, norm, outputs, inputs, size):
        weights[f"{name}.weight"] = (
            random.normal(size=(outputs, inputs, size, size)) / size / inputs**0.5
        )
        for kind, centre in (("weight", 1), ("bias", 0), ("running_mean", 0), ("running_var", 1)):
            weights[f"{norm}.{kind}"] = centre + random.uniform(-0.3, 0.3, outputs)
        weights[f"{norm}.num_batches_tracked"] = np.ones(())

    add("conv1", "bn1", 2, 3, 7)
    inputs = 2
    for stage, block in np.ndindex(4, 2):
        name, outputs = f"layer{stage + 1}.{block}", 2 * 2**stage
        add(f"{name}.conv1", f"{name}.bn1", outputs, inputs, 3)
        add(f"{name}.conv2", f"{name}.bn2", outputs, outputs, 3)
        if outputs > inputs:
            add(f"{name}.downsample.0", f"{name}.downsample.1", outputs, inputs, 1)
        inputs = outputs
    weights |= {"fc.weight": random.normal(size=(3, 16)), "fc.bias": random.normal(size=3)}
    weights = {name: np.array(array, np.float32) for name, array in weights.items()}
    safetensors.numpy.save_file(weights, tmp_path / "model.safetensors")

    images, labels = random.integers(256, size=(6, 37, 45, 3), dtype=np.uint8), np.arange(6) % 3
    data = fa.load_dataset(((images, labels),) * 2)
    experiment = build_experiment(
        preset_config("quick", model="resnet18", width=2, clients=1, init=str(tmp_path)), data
    )
    logits = jax.jit(experiment.model(experiment.inputs.hyperparameters).apply)(
        experiment.start.weights, images
    )
    scaled = (images / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    expected = jax.jit(torch_resnet18)(weights, np.float32(scaled).transpose(0, 3, 1, 2))
    np.testing.assert_allclose(logits, expected, atol=1e-4)
