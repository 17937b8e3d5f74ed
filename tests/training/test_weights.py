"""Weights that come in by --init, stay still by --freeze, and leave by export."""

import json
import subprocess
import sys
from contextlib import nullcontext

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import safetensors.numpy
from flax import nnx

import fedjax_act as fa
from fedjax_act.cli.main import execute
from fedjax_act.config.presets import preset_config
from fedjax_act.nn.flattening import flattened_readers
from fedjax_act.storage.weights import by_name
from fedjax_act.training.experiment import build_experiment
from tests import quadratics as q
from tests.runs import assert_same_run, finish, read, started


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
    bare = trained.folder / "bare.safetensors"
    safetensors.numpy.save_file(by_name(trained.variables), bare)
    other = np.zeros((40, 3, 3), np.uint8), np.arange(40) % 2
    fa.run(**options | {"dataset": other}, init=trained.folder, dry_run=True)
    assert "its head is for 3 classes, so head starts afresh" in capsys.readouterr().out
    for changes, message in (
        ({"init": bare, "width": 5}, r"dense1_norm/mean is \(4,\), and the model's \(5,\)"),
        ({"init": bare, "norm": "none"}, "the model has no batch_stats/dense1_norm/mean"),
        ({"model_args": {"depth": 3}}, "it lacks .*dense3"),
        ({"init": trained.folder / "config.json"}, "not in the safetensors format"),
        ({"freeze": "conv1"}, "no parameter fits 'conv1'. The layers are dense1,"),
        ({"freeze": "*"}, "nothing would train"),
    ):
        with pytest.raises(fa.InputError, match=message):
            fa.run(**{"init": trained.folder} | options | changes, dry_run=True)


@pytest.mark.parametrize("source", ["", "export"])
def test_what_the_weights_source_records_is_taken_and_a_conflict_refused(source, stripes, tmp_path):
    network = {"model": "convnet3", "width": 2, "act": "gelu", "gelu": "erf", "norm": "gn"}
    options = {"preset": "quick", "rounds": 1, "quiet": True}
    first = fa.run(**options, **network, gn_groups=2, dataset=stripes, out=tmp_path / "a")
    assert execute(["export", str(first.folder)]) == 0
    darker = dict(np.load(stripes))
    darker["x_train"] //= 2
    options |= {"init": first.folder / source, "dataset": darker, "lr": 1e-30}
    second = fa.run(**options, out=tmp_path / "b")
    assert second.metrics[0]["test_loss"] == pytest.approx(first.metrics[0]["test_loss"], rel=1e-5)
    for conflict in ({"act": "relu"}, {"norm": "ln"}, {"gn_groups": 1}, {"standardize": False}):
        with pytest.raises(fa.InputError, match=f"trained with `{next(iter(conflict))}`"):
            fa.run(**options, **conflict, dry_run=True)
    first.folder.rename(tmp_path / "gone")
    assert fa.run(**options | {"rounds": 2}, start_or_resume=True, out=second.folder).round == 2


def test_a_file_of_weights_never_decides_what_is_imported(trained, stripes, tmp_path):
    metadata = {"class_names": "null", "input": "{}", "act": '"os:abort"'}
    safetensors.numpy.save_file(by_name(trained.variables), tmp_path / "w.safetensors", metadata)
    with pytest.raises(fa.InputError, match="code that only you may name"):
        fa.run(preset="quick", dataset=stripes, init=tmp_path / "w.safetensors", dry_run=True)


def test_frozen_runs_agree_on_any_feed_chunk_and_devices_in_a_sweep_and_resumed(options, tmp_path):
    base = options | {"freeze": "dense1", "algorithm": "feddyn", "keep_momentum": True}
    base |= {"dp_noise": 0.1, "dp_seed": 1, "compression": "top-k:0.5", "error_feedback": True}
    whole = fa.run(**base, rounds=3, out=tmp_path / "whole", quiet=True)
    for name, value in (("feed", "host"), ("client_chunk", 3)):
        fa.run(**base, **{name: value}, rounds=3, out=tmp_path / name, quiet=True)
    fa.run(**base, rounds=1, out=tmp_path / "resumed", quiet=True)
    fa.run(resume=True, rounds=3, out=tmp_path / "resumed", quiet=True)
    sweep = {"base": base | {"rounds": 3}, "grid": {"seed": [1, 0]}}
    fa.run_sweep(sweep, runs_at_once=2, out=tmp_path / "sweep", quiet=True)
    repeat = "run", f"--config={whole.folder}", f"--out={tmp_path / 'devices'}"
    with started(*repeat, JAX_NUM_CPU_DEVICES="2") as process:
        finish(process)
    assert read(tmp_path / "devices", "summary.json")["devices_used"] == 2
    for name in ("feed", "client_chunk", "resumed", "devices", "sweep/seed=0"):
        assert_same_run(tmp_path / name, whole.folder, 1e-4)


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


class Flattens(nn.Module):
    channels_first: bool = False

    @nn.compact
    def __call__(self, x, train=False):
        x = nn.max_pool(nn.relu(nn.Conv(8, (1, 1), name="conv")(x)), (2, 2), (2, 2))
        x = (x.transpose(0, 3, 1, 2) if self.channels_first else x).reshape(len(x), -1)
        x = nn.BatchNorm(use_running_average=not train, name="norm")(x)
        return nn.Dense(3, name="out")(nn.relu(nn.Dense(32, name="hidden")(nn.tanh(x))))


class FlattensInNnx(nnx.Module):
    def __init__(self, input_shape, rngs):
        values = 8 * (input_shape[0] // 2) * (input_shape[1] // 2)
        self.conv, self.norm = nnx.Conv(3, 8, (1, 1), rngs=rngs), nnx.BatchNorm(values, rngs=rngs)
        self.hidden, self.out = nnx.Linear(values, 32, rngs=rngs), nnx.Linear(32, 3, rngs=rngs)

    def __call__(self, x):
        x = fa.max_pool(nnx.relu(self.conv(x))).reshape(len(x), -1)
        return self.out(nnx.relu(self.hidden(nnx.tanh(self.norm(x)))))


@pytest.mark.parametrize(
    ("model", "sides", "prefix", "beside"),
    [
        (Flattens(), (4, 4), "", "config.json"),
        (Flattens(), (6, 10), "model.", "preprocessor_config.json"),
        (Flattens(channels_first=True), (4, 4), "_orig_mod.net.", "config.json"),
        (FlattensInNnx, (4, 6), "module.", "config.json"),
    ],
)
def test_flattened_maps_give_pytorchs_logits(model, sides, prefix, beside, tmp_path):
    random, values = np.random.default_rng(0), 2 * sides[0] * sides[1]
    shapes = {"conv": (8, 3, 1, 1), "norm": (values,), "hidden": (32, values), "out": (3, 32)}
    w = {f"{layer}.weight": random.normal(0, 0.3, shape) for layer, shape in shapes.items()}
    w |= {f"{layer}.bias": random.normal(size=shape[0]) for layer, shape in shapes.items()}
    w |= {f"norm.running_{name}": random.uniform(0.5, 2, values) for name in ("mean", "var")}
    stored = {prefix + name: np.float32(array) for name, array in w.items()}
    safetensors.numpy.save_file(stored, tmp_path / "model.safetensors")
    mean, std = [0.5, 0.4, 0.1], [0.5, 0.2, 0.3]
    about = {"pretrained_cfg": {"mean": mean, "std": std}}
    about = about if beside == "config.json" else {"image_mean": mean, "image_std": std}
    (tmp_path / beside).write_text(json.dumps(about))

    images, labels = random.integers(256, size=(6, *sides, 3), dtype=np.uint8), np.arange(6) % 3
    x = ((images / 255 - mean) / std).transpose(0, 3, 1, 2)
    x = np.einsum("oc,nchw->nohw", w["conv.weight"][..., 0, 0], x) + w["conv.bias"][:, None, None]
    x = np.maximum(x, 0).reshape(6, 8, sides[0] // 2, 2, -1, 2).max((3, 5)).reshape(6, -1)
    x = (x - w["norm.running_mean"]) / np.sqrt(w["norm.running_var"] + 1e-5)
    x = np.tanh(x * w["norm.weight"] + w["norm.bias"]) @ w["hidden.weight"].T + w["hidden.bias"]
    expected = np.maximum(x, 0) @ w["out.weight"].T + w["out.bias"]

    class Check(fa.Callback):
        def on_start(self, progress):
            logits = progress.model.apply(progress.variables, images)
            np.testing.assert_allclose(logits, expected, atol=1e-4)
            raise StopIteration  # The first weights are all that this needs.

    options = {"preset": "quick", "dataset": ((images, labels),) * 2, "clients": 1, "quiet": True}
    with pytest.raises(StopIteration):
        fa.run(**options, model=model, init=tmp_path, callbacks=[Check()], out=tmp_path / "run")


def rows(x):
    return x.reshape(len(x), -1)


@pytest.mark.quick
@pytest.mark.parametrize(
    ("flatten", "channels"),
    [
        (lambda x: rows(x.reshape(len(x), 6, -1)), 4),
        (lambda x: rows(jax.image.resize(x, (len(x), 3, 3, 4), "linear")), 4),
        (lambda x: rows(x.reshape(len(x), 2, 3, 2, 3, 4).mean((2, 4))), 4),
        (lambda x: rows(nn.GroupNorm(2)(jnp.concatenate([x, x], -1))), 8),
        (lambda x: rows(nn.Dense(5)(x).mean(2)), 5),
        (lambda x: rows(x.reshape(len(x), -1, 4).swapaxes(1, 2)), None),
        (lambda x: jnp.concatenate([x.mean((1, 2)), x.max((1, 2))], 1), None),
        (lambda x: rows(x.swapaxes(2, 3)), "refused"),
        (lambda x: jnp.concatenate([rows(x), x.mean((1, 2))], 1), "refused"),
    ],
)
def test_the_channels_are_followed_to_the_dense_layer_or_it_is_refused(flatten, channels):
    class Net(nn.Module):
        @nn.compact
        def __call__(self, x):
            return nn.Dense(3, name="head")(flatten(nn.Conv(4, (3, 3))(x)))

    shapes = jax.eval_shape(Net().init, jax.random.key(0), np.zeros((1, 6, 6, 3), np.float32))
    with pytest.raises(fa.InputError, match="followed") if channels == "refused" else nullcontext():
        expected = {("params", "head", "kernel"): channels} if channels else {}
        assert flattened_readers(Net(), shapes, (6, 6, 3)) == expected
