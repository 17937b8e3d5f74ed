import json
import os
import time

import jax
import numpy as np
import pytest

from fedjax_act.bench import trials
from fedjax_act.bench.isolated import Failed, isolated
from fedjax_act.bench.search import Search
from fedjax_act.bench.trials import Check, Timing
from fedjax_act.cli import bench
from fedjax_act.cli.main import execute
from fedjax_act.training.measured import Measured, measured_path
from tests.runs import assert_same_run, read

TINY = ["bench", "--width=2", "--cohort=2", "--client-size=4"]


@pytest.fixture
def in_this_process(monkeypatch):
    monkeypatch.setattr(bench, "isolated", lambda call, *arguments, seconds=None: call(*arguments))


def test_the_command_checks_times_and_saves(in_this_process, monkeypatch, tmp_path, capsys):
    monkeypatch.delitem(trials.PRECISIONS, "float32, highest")
    assert execute([*TINY, f"--out={tmp_path / 'new/bench.json'}"]) == 0
    results = read(tmp_path / "new", "bench.json")
    assert results == json.loads(measured_path().read_text())
    distances = {name: check["distance"] for name, check in results["checks"].items()}
    assert 0 < distances["float32"] < 1e-4 < distances["bfloat16"] < 0.1
    cpu = jax.default_backend() == "cpu"
    for name, values in {
        "precision": {"bfloat16", "float32"},
        "client_chunk": {1, 2},
        "convolution": {None, "grouped" if cpu else "separate", "products"},
        "runs_at_once": {1, 2},
    }.items():
        assert {trial[name] for trial in results["trials"]} >= values
    forward = 2 * (32 * 32 * 9 * (3 * 2 + 2 * 2 + 2 * 4 + 4 * 4) + 16 * 16 * 4 * 10)
    for trial in results["trials"]:
        assert trial["passed_over"] is None
        assert trial["teraflops"] == pytest.approx(3 * forward * trial["images_per_second"] / 1e12)
        assert trial["paper_seconds"] > 10_000_000 / trial["images_per_second"]
    tried = {trial["command_buffers"] for trial in results["trials"]}
    assert tried == ({None, "off", "all"} if jax.default_backend() == "gpu" else {None})
    assert {Measured(**best).command_buffers for best in results["best"].values()} <= tried
    assert "TFLOP/s" in capsys.readouterr().out


def test_a_device_with_wrong_results_fails_and_saves_nothing(in_this_process, monkeypatch, capsys):
    real = trials.reference_round
    monkeypatch.setattr(trials, "PRECISIONS", {"float32": {}})
    monkeypatch.setattr(
        trials, "reference_round", lambda config, start, clients: real(config, start, clients[1:])
    )
    assert execute(TINY) == 1
    assert "results are wrong" in capsys.readouterr().err
    assert not measured_path().exists()


def test_later_runs_use_the_best_settings_and_say_so(small, finished, tmp_path, capsys):
    best = {"chunk_load": 10**9, "runs_load": 1, "convolution": "grouped", "command_buffers": None}
    measured_path().parent.mkdir(parents=True)
    measured_path().write_text(json.dumps({"best": {"float32": best}}))
    assert execute(["run", *small, f"--out={tmp_path / 'run'}"]) == 0
    assert "bench measured (--client-chunk=5, convolution: grouped)" in capsys.readouterr().out
    device = read(tmp_path / "run", "config.json")["device"]
    assert (device["client_chunk"], device["convolution"], device["measured"]) == (
        5,
        "grouped",
        True,
    )
    assert_same_run(tmp_path / "run", finished, 2e-5)

    assert execute(["run", *small, "--precision=bfloat16", "--dry-run"]) == 0
    assert "bench" not in capsys.readouterr().out.partition("{")[0]


@pytest.mark.parametrize("text", ["", "[]", '{"best": {"float32": {"chunk_load": 0}}}'])
def test_damaged_settings_are_named(small, text, capsys):
    measured_path().parent.mkdir(parents=True)
    measured_path().write_text(text)
    assert execute(["run", *small, "--dry-run"]) == 2
    assert f"{measured_path()} is damaged" in capsys.readouterr().err


def test_on_a_mock_gpu_the_search_passes_over_what_fails_or_changes_the_numbers():
    def measure(trial, tests):
        chunk = trial.client_chunk or 20
        if trial.runs_at_once == 4:
            raise Failed("RESOURCE_EXHAUSTED")
        speed = {1: 50, 5: 200, 20: 100}[chunk] * trial.runs_at_once
        speed *= {"products": 9, "separate": 1.01}.get(trial.convolution, 1)
        speed *= {"all": 1.5, "off": 0.5}.get(trial.command_buffers, 1)
        update = np.array([1, np.nan if trial.convolution == "products" else 1])
        return Timing(chunk, 10 * chunk, speed, 0, 0, 0, 1000 if tests else None, update)

    checks, outcomes = dict.fromkeys(trials.PRECISIONS, Check("tensorfloat32", 0, 0.05)), []
    best = Search("gpu", 20, checks, measure, outcomes.append).run()
    expected = Measured(chunk_load=50, runs_load=100, command_buffers="all")
    assert best == {"bfloat16": expected, "float32": expected}
    problems = [outcome.problem for outcome in outcomes if outcome.problem]
    assert problems == ["its update differs by nan of its length", "RESOURCE_EXHAUSTED"] * 2
    assert outcomes[0].paper_seconds == 10_000_000 / 100 + 2_000_000 / 1000
    assert outcomes[-1].trial.precision == "float32, highest"


def test_a_trial_has_its_own_process_whose_end_is_reported():
    assert isolated(os.getpid) != os.getpid()
    with pytest.raises(Failed, match="died, with exit code 7"):
        isolated(os._exit, 7)
    with pytest.raises(Failed, match="invalid literal"):
        isolated(int, "x")
    with pytest.raises(Failed, match="stopped after 0 s"):
        isolated(time.sleep, 999, seconds=0.1)
