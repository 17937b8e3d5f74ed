import json
import shutil

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_file_loader import RawEventFileLoader
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.util.tensor_util import make_ndarray

import fedjax_act as fa
from fedjax_act.cli.main import execute
from fedjax_act.report.analysis_pictures import draw_cka
from tests.runs import assert_same_run, contents, read

NAMES = ("features", "cka", "weights", "landscape")


@pytest.fixture(scope="module")
def keeping(small, tmp_path_factory):
    """`finished`, in two sittings, of which only the first asks to keep a round."""
    folder = tmp_path_factory.mktemp("keeping")
    first = ["--rounds=4", "--keep-rounds=2", "--tensorboard", "--checkpoint-seconds=0"]
    assert execute(["run", *small, *first, f"--out={folder}"]) == 0
    assert execute(["run", "--resume", f"--out={folder}", "--rounds=6", "--keep-rounds"]) == 0
    return folder


def test_a_kept_round_stays_and_changes_nothing(keeping, finished):
    assert_same_run(keeping, finished)
    assert fa.load_run(keeping, round=2).round == 2
    with pytest.raises(fa.InputError, match="round 4, only of: 2, 6"):
        fa.load_run(keeping, round=4)


def test_tensorboard_has_each_round_once(keeping):
    [file] = (keeping / "tensorboard").iterdir()
    events = map(Event.FromString, RawEventFileLoader(str(file)).Load())
    values = [(event.step, value) for event in events for value in event.summary.value]
    losses = [(step, make_ndarray(v.tensor)) for step, v in values if v.tag == "train_loss"]
    lines = read(keeping, "metrics.jsonl")
    assert losses == [(line["round"], line["train_loss"]) for line in lines]


def test_all_four_analyses_of_a_kept_round(keeping):
    flags = ["--round=2", "--clients=3", "--grid=3", "--label=middle"]
    assert execute(["analyze", str(keeping), *flags]) == 0
    features, cka, weights, landscape = (
        read(keeping / "analysis", f"{name}.json")["runs"][0] for name in NAMES
    )
    lines = read(keeping, "metrics.jsonl")
    assert landscape["loss"][1][1] == pytest.approx(lines[1]["test_loss"], rel=1e-5)
    assert cka["clients"] == weights["clients"]
    assert set(cka["clients"]) < set(lines[2]["clients"])
    assert list(weights["layers"]) == ["conv1", "conv2", "conv3", "head"]
    assert all(layer["mean"] > 0 for layer in weights["layers"].values())
    assert all(0 < layer["mean"] < 1 for layer in cka["layers"].values())
    assert (features["class"], sum(features["shares"])) == ("middle", pytest.approx(1))
    assert -1 < features["edges"][0] < features["edges"][-1] < 1
    assert all((keeping / f"analysis/{name}.png").stat().st_size > 10_000 for name in NAMES)


def test_runs_side_by_side_share_their_bins(finished, small, tmp_path):
    other, out = tmp_path / "other", tmp_path / "out"
    assert execute(["run", *small, "--seed=1", "--rounds=1", f"--out={other}"]) == 0
    before = contents(finished)
    assert execute(["analyze", str(finished), str(other), "--only=features", f"--out={out}"]) == 0
    first, second = read(out, "features.json")["runs"]
    assert first["edges"] == second["edges"]
    assert first["shares"] != second["shares"]
    assert first["edges"][-1] == pytest.approx(max(first["highest"], second["highest"]))
    assert contents(finished) == before


def test_an_undefined_layer_and_any_name_can_be_drawn():
    layers = {"dead": {"mean": None, "pairs": [[None] * 2] * 2}}
    run = {"label": "_$\\oops$", "round": 1, "clients": [0, 1], "layers": layers}
    assert draw_cka([run]).startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--round=3", "only of: 6"),
        ("--label=midle", "Did you mean middle?"),
        ("--grid=4", "must be odd"),
        ("--only=ckaa", "Did you mean cka?"),
        ("--dataset=other.npz", "had other data"),
        ("absent", "absent/config.json: No such file"),
    ],
)
def test_bad_input_is_refused_before_any_work(
    finished, stripes, flags, message, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    with np.load(stripes) as arrays:
        np.savez("other.npz", **dict(arrays) | {"y_test": arrays["y_test"][::-1]})
    shutil.copytree(finished, "run")
    assert execute(["analyze", "run", flags]) == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "run/analysis").exists()


def test_a_run_whose_model_is_elsewhere_is_named(finished, tmp_path, capsys):
    run = shutil.copytree(finished, tmp_path / "run")
    moved = read(run, "config.json") | {"model": "absent_module:Net"}
    (run / "config.json").write_text(json.dumps(moved))
    assert execute(["analyze", str(run)]) == 2
    assert f"The run in {run} cannot be rebuilt from here" in capsys.readouterr().err
