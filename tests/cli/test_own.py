"""Users' models, activations and clients, and each algorithm, through the commands."""

from dataclasses import replace

import flax.linen as nn
import jax
import numpy as np
import pytest

import fedjax_act as fa
from fedjax_act.cli.main import execute
from fedjax_act.config.config import Config
from fedjax_act.config.parts.rule import ALGORITHMS
from fedjax_act.nn.norms import NORMS
from fedjax_act.training.experiment import build_experiment
from tests import own_models
from tests.runs import assert_same_run, read

OWN = "tests.own_models"


@pytest.fixture
def flags(stripes):
    return ["--preset=quick", f"--dataset={stripes}", "--rounds=4", "--eval-every=2"]


@pytest.mark.parametrize(("model", "norm", "clip"), [("Plain", "bn", 0), ("WithPN", "pn", 2)])
def test_a_users_model_trains_resumes_and_is_analysed(flags, tmp_path, model, norm, clip):
    whole, cut = tmp_path / "whole", tmp_path / "cut"
    flags = [*flags, f"--model={OWN}:{model}", "--algorithm=fedbn"]
    assert execute(["run", *flags, f"--out={whole}"]) == 0
    assert execute(["run", *flags, "--rounds=2", f"--out={cut}"]) == 0
    assert execute(["run", "--resume", "--rounds=4", f"--out={cut}"]) == 0
    assert_same_run(cut, whole)
    run = fa.load_run(whole)
    assert (run.config["norm"], run.config["clip_norm"]) == (norm, clip)
    assert run.metrics[-1]["client_accuracy_mean"] > 0.9
    assert execute(["analyze", str(whole), "--only=weights"]) == 0
    [distances] = read(whole / "analysis", "weights.json")["runs"]
    assert ("temperature" in distances["layers"]) == (model == "WithPN")


def test_a_sweep_of_users_activations_over_uneven_clients(flags, stripes, tmp_path):
    options = [*flags, f"--model={OWN}:Open", "--algorithm=scaffold", "--partition=quantity"]
    (tmp_path / "a.toml").write_text(
        f'[grid]\nact = ["{OWN}:softsign", "flax.linen:PReLU"]\nalpha = [0.3, 1000]\n'
    )
    sweep = ["sweep", str(tmp_path / "a.toml"), *options, f"--out={tmp_path / 'all'}"]
    assert execute([*sweep, "--runs-at-once=2"]) == 0
    alone = ["--act=flax.linen:PReLU", "--alpha=1000", f"--out={tmp_path / 'alone'}"]
    assert execute(["run", *options, *alone]) == 0
    assert_same_run(tmp_path / "all/act=flax.linen_PReLU,alpha=1000.0", tmp_path / "alone", 1e-4)
    assert "PReLU_0" in fa.load_run(tmp_path / "alone").variables["params"]
    assert execute(sweep) == 0
    assert len(list(tmp_path.glob("all/*/config.json"))) == 4
    assert execute(["report", str(tmp_path / "all")]) == 0
    assert "Worst tenth" in (tmp_path / "all/report.html").read_text()


def test_each_algorithm_takes_each_normalisation_or_says_why_not(stripes):
    dataset, refused = fa.load_dataset(stripes), []
    for algorithm in ALGORITHMS:
        for norm in NORMS:
            try:
                own = {"algorithm": algorithm, "lora": 2 if algorithm.endswith("-lora") else None}
                config = Config(model=f"{OWN}:Open", norm=norm, crop_padding=0, **own)
                # BN and NPN have every kind of variable. FedBN looks into a user's model.
                if norm in ("bn", "npn") or algorithm == "fedbn":
                    built = build_experiment(config, dataset)
                    arguments = built.inputs, dataset.train
                    state = jax.eval_shape(built.initial_state, jax.random.key(0), *arguments)
                    after, _ = jax.eval_shape(built.round, state, *arguments)
                    assert after == replace(state, past_models=None)  # The host keeps those.
            except fa.InputError:
                refused.append((algorithm, norm))
    assert refused == [
        ("fedbn", norm) for norm in ("none", "ws", "gn_ws")
    ]  # It has no convolution.


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ([f"--model={OWN}:Plain", "--act=tanh"], "takes no argument `act`"),
        ([f"--model={OWN}:Plain", "--norm=gn"], "takes no argument `norm`"),
        ([f"--model={OWN}:Plain", "--gn-groups=2"], "--gn-groups=2 would change nothing"),
        ([f"--model={OWN}:WithPN", "--pn-form=literal"], "--pn-form=literal would change nothing"),
        ([f"--model={OWN}:WithPN", "--noise-variance=0.5"], "takes no argument `norm`"),
        ([f"--model={OWN}:Plain", "--micro-batch-size=2"], "same dropout"),
        ([f"--model={OWN}:ten_classes"], "shape (6, 3), not (6, 10)"),
        ([f"--model={OWN}:Broken"], "own_models.py)"),
        ([f"--model={OWN}:Missing"], "no attribute 'Missing'"),
        (["--model=no/such/file.py:Net"], "no file"),
        (["--act=jax.numpy:sum"], "the shape that it is given"),
        (["--model=lenet"], "--image-size"),
        (["--algorithm=fedbn"], "--norm=bn"),
        (["--algorithm=fednova", "--keep-momentum"], "--no-keep-momentum"),
        (["--partition=natural"], "client_id"),
        (["--partition=classes", "--classes-per-client=4"], "at most 3"),
    ],
)
def test_bad_input_is_named_before_anything_is_written(flags, tmp_path, capsys, given, cause):
    assert execute(["run", *flags, *given, f"--out={tmp_path / 'run'}"]) == 2
    assert cause in capsys.readouterr().err
    assert not (tmp_path / "run").exists()


def test_a_plain_convolution_takes_the_tuned_path_and_padding_enters_no_statistic():
    key, model = jax.random.key(0), own_models.Plain(3)
    batch = {"x": jax.random.normal(key, (8, 4, 4, 2)), "y": np.zeros(8, int)}
    arguments = model.init(key, batch["x"]), key, batch, np.arange(8) < 5
    with jax.default_device(jax.devices("cpu")[0]):
        loss = jax.jit(fa.classifier(model))
        assert (
            "convolution" not in loss.trace(*arguments).lower(lowering_platforms=("cpu",)).as_text()
        )
        mean = loss(*arguments).statistics["batch_stats"]["BatchNorm_0"]["mean"]
    real = nn.Conv(8, (3, 3)).apply({"params": arguments[0]["params"]["Conv_0"]}, batch["x"][:5])
    np.testing.assert_allclose(mean, 0.5 * real.mean((0, 1, 2)), atol=1e-6)


@pytest.mark.parametrize("partition", ["natural", "dirichlet"])
def test_accuracy_across_clients_against_a_plain_loop(stripes, tmp_path, partition):
    arrays = dict(np.load(stripes))
    arrays |= {"client_id": np.arange(603) % 12, "client_id_test": np.arange(50) % 13 + 1}
    np.savez(tmp_path / "a.npz", **arrays)
    options = [f"--dataset={tmp_path / 'a.npz'}", f"--model={OWN}:Open", f"--partition={partition}"]
    options += ["--preset=quick", "--no-standardize", "--lr=0.003", f"--out={tmp_path / 'run'}"]
    assert execute(["run", *options, "--rounds=1"]) == 0
    assert execute(["run", *options, "--rounds=2", "--resume"]) == 0
    run, labels = fa.load_run(tmp_path / "run"), arrays["y_test"]
    logits = own_models.Open(3, nn.relu, None).apply(run.variables, arrays["x_test"] / 255)
    right = np.asarray(logits).argmax(1) == labels
    counts = np.array(read(tmp_path / "run", "partition.json")["class_counts"])
    if partition == "natural":
        assert len(counts) == run.config["clients"] == 12
        each = [right[arrays["client_id_test"] == client].mean() for client in range(1, 14)]
    else:
        each = counts @ [right[labels == label].mean() for label in range(3)] / counts.sum(1)
    ours = [run.summary[f"client_accuracy_{n}"] for n in ("mean", "deviation", "worst_tenth")]
    assert ours == pytest.approx([np.mean(each), np.std(each), np.sort(each)[:2].mean()], abs=1e-6)
    assert np.std(each) > 0.05


def test_lenet_has_its_known_size():
    shapes = jax.eval_shape(fa.LeNet(classes=10).init, jax.random.key(0), np.zeros((1, 28, 28, 1)))
    assert sum(leaf.size for leaf in jax.tree.leaves(shapes)) == 44_426
