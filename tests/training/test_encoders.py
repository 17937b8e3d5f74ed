"""Pretrained encoders and LoRA through whole runs, on a tiny repository in a folder."""

import json
import shutil

import jax
import numpy as np
import pytest
import safetensors.numpy
from flax.traverse_util import flatten_dict
from scipy.special import erf, softmax

import fedjax_act as fa
from fedjax_act.cli.main import execute
from tests.runs import assert_same_run
from tests.texts import HEADS, WIDTH, write_encoder, write_texts

TEXTS = ["my good cat", "soup", "the the a unheard dog"]
RANK = 2
ADAPTER_BYTES = 4 * 2 * 2 * RANK * WIDTH  # all A, or all B: two layers' query and value
HEAD_BYTES = 4 * (WIDTH + 1) * 2


def numpy_encoder(arrays, tokens, first_position):
    """One text without padding, by the equations of Devlin et al."""

    def linear(name, x):
        return x @ arrays[f"{name}.weight"].T.astype(float) + arrays[f"{name}.bias"]

    def norm(name, x):
        x = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-5)
        return x * arrays[f"{name}.LayerNorm.weight"] + arrays[f"{name}.LayerNorm.bias"]

    rows = {"word": tokens, "position": first_position + np.arange(len(tokens)), "token_type": 0}
    x = sum(arrays[f"embeddings.{name}_embeddings.weight"][own] for name, own in rows.items())
    x = norm("embeddings", x.astype(float))
    for layer in ("encoder.layer.0", "encoder.layer.1"):
        split = (
            np.split(linear(f"{layer}.attention.self.{name}", x), HEADS, axis=1)
            for name in ("query", "key", "value")
        )
        heads = [
            softmax(q @ k.T / np.sqrt(WIDTH / HEADS), 1) @ v for q, k, v in zip(*split, strict=True)
        ]
        attended = linear(f"{layer}.attention.output.dense", np.hstack(heads))
        x = norm(f"{layer}.attention.output", x + attended)
        hidden = linear(f"{layer}.intermediate.dense", x)
        hidden = hidden * (1 + erf(hidden / np.sqrt(2))) / 2
        x = norm(f"{layer}.output", x + linear(f"{layer}.output.dense", hidden))
    return x


@pytest.fixture(scope="module")
def options(tmp_path_factory):
    folder = tmp_path_factory.mktemp("encoder")
    write_encoder(folder / "bert")
    return {
        "dataset": write_texts(folder / "texts.csv"),
        "init": folder / "bert",
        "lora": RANK,
        "optimizer": "adam",
        "lr": 0.03,
        "participation": 1,
        "local_epochs": 1,
        "batch_size": 8,
        "rounds": 6,
        "quiet": True,
    }


@pytest.fixture(scope="module")
def exact(options, shared_compilations, tmp_path_factory):
    return fa.run(**options, algorithm="fedex-lora", out=tmp_path_factory.mktemp("exact"))


@pytest.mark.parametrize(("kind", "first_position"), [("bert", 0), ("roberta", 2)])
def test_an_encoder_equals_its_equations(kind, first_position, options, tmp_path):
    arrays = write_encoder(tmp_path / kind, kind)
    frozen = {"init": tmp_path / kind, "lora": 0, "rounds": 1}
    run = fa.run(**options | frozen, out=tmp_path / "run")
    tokens, head = run.encode(TEXTS), run.variables["params"]["head"]
    assert tokens[1, :4].tolist() == [2, 12, 3, -1]
    assert list(run.variables["params"]) == ["head"]
    means = [numpy_encoder(arrays, row[row >= 0], first_position).mean(0) for row in tokens]
    logits = jax.jit(run.model().apply)(run.variables, tokens)
    np.testing.assert_allclose(logits, means @ head["kernel"] + head["bias"], atol=1e-5)


def test_a_checkpoint_has_the_adapters_the_head_and_the_residual_alone(exact):
    adapted = [f"layer{number}_{name}" for number in (0, 1) for name in ("query", "value")]
    assert set(flatten_dict(exact.variables, sep="/")) == {
        *("params/head/kernel", "params/head/bias"),
        *(f"params/{layer}/lora_{side}" for layer in adapted for side in "ab"),
        *(f"lora_residual/{layer}/kernel" for layer in adapted),
    }
    assert all(np.any(leaf) for leaf in jax.tree.leaves(exact.variables))
    assert exact.metrics[-1]["train_loss"] < exact.metrics[0]["train_loss"]
    sent = 2 * ADAPTER_BYTES + HEAD_BYTES
    assert exact.metrics[0]["bytes_up"] == 4 * sent
    assert exact.metrics[0]["bytes_down"] == 4 * (sent + 4 * 4 * WIDTH**2)


@pytest.mark.parametrize(
    ("algorithm", "sent"), [("ffa-lora", ADAPTER_BYTES + HEAD_BYTES), ("fedsa-lora", ADAPTER_BYTES)]
)
def test_a_method_sends_only_its_own_part(algorithm, sent, options, tmp_path):
    [line] = fa.run(**options | {"rounds": 1}, algorithm=algorithm, out=tmp_path).metrics
    assert line["bytes_up"] == line["bytes_down"] == 4 * sent


def test_a_merged_export_predicts_as_the_run_does_and_starts_another(exact, options, tmp_path):
    tokens = exact.encode(TEXTS)
    logits = jax.jit(exact.model().apply)(exact.variables, tokens)
    assert execute(["export", str(exact.folder), f"--out={tmp_path / 'merged'}"]) == 0
    function = jax.export.deserialize((tmp_path / "merged/model.jaxexport").read_bytes())
    np.testing.assert_allclose(function.call(tokens), logits, atol=1e-5)

    merged = safetensors.numpy.load_file(tmp_path / "merged/model.safetensors")
    assert not any("lora" in name for name in merged)
    base = safetensors.numpy.load_file(options["init"] / "model.safetensors")
    own = exact.variables["params"]["layer1_value"]
    residual = exact.variables["lora_residual"]["layer1_value"]["kernel"]
    change = 2 * (own["lora_a"] @ own["lora_b"] + residual)
    expected = base["encoder.layer.1.attention.self.value.weight"].T + change
    np.testing.assert_allclose(merged["params/layer1_value/kernel"], expected, atol=1e-6)

    still = {"init": tmp_path / "merged", "lora": 0, "rounds": 1, "lr": 1e-12}
    again = fa.run(**options | still, out=tmp_path / "again")
    assert again.summary["final_loss"] == pytest.approx(exact.summary["final_loss"], rel=1e-4)

    assert execute(["export", str(exact.folder), "--no-merge", f"--out={tmp_path / 'apart'}"]) == 0
    apart = safetensors.numpy.load_file(tmp_path / "apart/model.safetensors")
    assert set(apart) == set(flatten_dict(exact.variables, sep="/"))


def test_a_resumed_run_is_the_same_and_needs_the_same_frozen_weights(exact, options, tmp_path):
    base = shutil.copytree(options["init"], tmp_path / "base")
    folder = tmp_path / "run"
    fa.run(**options | {"rounds": 3, "init": base}, algorithm="fedex-lora", out=folder)
    write_encoder(base, seed=1)
    with pytest.raises(fa.InputError, match="has changed since the run froze"):
        fa.load_run(folder).model()
    with pytest.raises(fa.InputError, match="base has changed since"):
        fa.run(out=folder, resume=True, rounds=6, quiet=True)
    write_encoder(base)
    fa.run(out=folder, resume=True, rounds=6, quiet=True)
    assert_same_run(folder, exact.folder)


def test_another_architecture_is_refused_by_name(options, tmp_path):
    (tmp_path / "gpt").mkdir()
    (tmp_path / "gpt/config.json").write_text(json.dumps({"model_type": "gpt2"}))
    shutil.copy(options["init"] / "tokenizer.json", tmp_path / "gpt")
    with pytest.raises(fa.InputError, match="its architecture is gpt2"):
        fa.run(**options | {"init": tmp_path / "gpt"}, model="bert", dry_run=True)


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"algorithm": "ffa-lora", "lora": None}, "needs adapters"),
        ({"algorithm": "fedex-lora", "server_lr": 0.5}, "exact mean"),
        ({"algorithm": "fedex-lora", "compression": "sign"}, "multiplies each client's own"),
        ({"task": "next-token"}, "see the later ones"),
        ({"lora_layers": ["nothing"]}, "nothing"),
    ],
)
def test_what_cannot_work_is_refused_with_the_reason(changes, reason, options):
    with pytest.raises(fa.InputError, match=reason):
        fa.run(**options | changes, dry_run=True)
