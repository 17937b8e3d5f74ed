import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import jax
import matplotlib.image
import numpy as np
import pytest

from fedjax_act.cli.main import execute

SCRIPT = Path(__file__).parents[2] / "experiments" / "run.py"


def strict_json(text):
    return json.loads(text, parse_constant=pytest.fail)


def read(folder, name):
    if name == "metrics.jsonl":
        return [strict_json(line) for line in (folder / name).read_text().splitlines()]
    return strict_json((folder / name).read_text())


def without_times(folder):
    return [line | {"seconds": None} for line in read(folder, "metrics.jsonl")]


@pytest.fixture(scope="module")
def small(stripes):
    return ["--preset=quick", f"--dataset={stripes}", "--model=convnet3", "--width=4", "--rounds=5"]


@pytest.fixture(scope="module")
def finished(small, tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    assert execute(["run", *small, "--act=Tanh", "--eval-every=2", f"--out={folder}"]) == 0
    return folder


def test_the_readmes_run_learns_the_digits(tmp_path):
    environment = os.environ | {"JAX_PLATFORMS": "cpu"}
    command = [sys.executable, SCRIPT, "--act=tanh"]
    result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert result.stdout.startswith("Preset quick, because this is a CPU. --preset=paper")
    [folder] = (tmp_path / "runs").iterdir()
    assert read(folder, "summary.json")["final_accuracy"] > 0.85


def test_the_run_folder(finished, stripes):
    names = {"config.json", "partition.json", "metrics.jsonl", "summary.json", "curves.png"}
    assert {path.name for path in finished.iterdir()} == names
    config = read(finished, "config.json")
    assert (config["format_version"], config["act"], config["width"]) == (1, "tanh", 4)
    assert config["versions"]["jax"] == jax.__version__

    counts = np.array(read(finished, "partition.json")["class_counts"])
    assert counts.shape == (20, 3)
    assert counts.sum(0).tolist() == np.bincount(np.load(stripes)["y_train"]).tolist()

    lines = read(finished, "metrics.jsonl")
    assert [line["round"] for line in lines] == [1, 2, 3, 4, 5]
    assert [line["round"] for line in lines if "test_loss" in line] == [2, 4, 5]
    assert {len(set(line["clients"])) for line in lines} == {5}
    assert lines[-1]["train_loss"] < lines[0]["train_loss"]

    summary = read(finished, "summary.json")
    assert (summary["status"], summary["devices_used"]) == ("finished", 1)
    assert summary["class_names"] == ["top", "middle", "bottom"]
    assert summary["final_accuracy"] == lines[-1]["test_accuracy"]
    assert summary["best_accuracy"] == max(line.get("test_accuracy", 0) for line in lines)
    real_images = sum(2 * counts[line["clients"]].sum() for line in lines)
    seconds = sum(line["seconds"] for line in lines)
    assert summary["images_per_second"] == pytest.approx(real_images / seconds)
    assert matplotlib.image.imread(finished / "curves.png").std() > 0


def test_config_repeats_a_run_after_another_with_the_same_draws(finished, tmp_path):
    config = f"--config={finished / 'config.json'}"
    other, again = tmp_path / "other", tmp_path / "again"
    assert execute(["run", config, "--act=relu", "--precision=bfloat16", f"--out={other}"]) == 0
    assert execute(["run", config, f"--out={again}"]) == 0
    assert without_times(again) == without_times(finished) != without_times(other)
    assert read(other, "partition.json") == read(finished, "partition.json")
    for theirs, ours in zip(without_times(other), without_times(finished), strict=True):
        assert theirs["clients"] == ours["clients"]


def test_npn_under_fedprox_learns_and_logs_its_residuals(small, tmp_path):
    flags = ["--norm=npn", "--noise=uniform", "--algorithm=fedprox", f"--out={tmp_path}"]
    assert execute(["run", *small, *flags]) == 0
    last = read(tmp_path, "metrics.jsonl")[-1]
    assert last["test_top3_accuracy"] == 1 >= last["test_top2_accuracy"] >= last["test_accuracy"]
    assert last["test_accuracy"] > 0.8
    for symbol in ("h1", "h2"):
        assert 0 < last[f"residual_{symbol}_median"] < last[f"residual_{symbol}_max"]


def test_changed_data_is_pointed_out(finished, tmp_path, capsys):
    changed = tmp_path / "config.json"
    changed.write_text(json.dumps(read(finished, "config.json") | {"data_checksum": "sha256:0"}))
    for config, warned in ((finished, False), (changed, True)):
        assert execute(["run", f"--config={config}", "--dry-run"]) == 0
        assert ("the data differs" in capsys.readouterr().err) == warned


def test_a_run_never_overwrites_another(small, finished, capsys):
    before = {path: path.read_bytes() for path in finished.iterdir()}
    assert execute(["run", *small, f"--out={finished}"]) == 2
    assert "never overwrites" in capsys.readouterr().err
    assert {path: path.read_bytes() for path in finished.iterdir()} == before


def test_divergence_names_the_round_and_the_clients(small, tmp_path, capsys):
    assert execute(["run", *small, "--lr=1e20", f"--out={tmp_path}"]) == 3
    [line], summary = read(tmp_path, "metrics.jsonl"), read(tmp_path, "summary.json")
    assert (line["train_loss"], line["diverged_clients"]) == (None, line["clients"])
    assert (summary["status"], summary["final_accuracy"]) == ("diverged", None)
    assert (
        f"round 1, the loss or weights of clients {line['clients'][0]}," in capsys.readouterr().err
    )


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_leaves_a_readable_folder(small, tmp_path, number):
    command = [sys.executable, SCRIPT, *small, "--rounds=1000000", f"--out={tmp_path}"]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as run:
        try:
            next(line for line in run.stdout if line.startswith("Round 3/"))
            run.send_signal(number)
            errors = run.communicate(timeout=120)[1]
        finally:
            run.kill()
    assert run.returncode == 128 + number
    assert "Traceback" not in errors
    summary = read(tmp_path, "summary.json")
    assert summary["status"] == "interrupted"
    assert summary["rounds"] == len(read(tmp_path, "metrics.jsonl")) >= 3
    assert (tmp_path / "curves.png").exists()
