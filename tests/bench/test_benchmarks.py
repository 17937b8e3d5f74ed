"""The parts of experiments/benchmarks that need no other simulator."""

import importlib
import json
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from experiments.rebuild.speed import beside_pytorch

BENCHMARKS = Path(__file__).parents[2] / "experiments" / "benchmarks"


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    return importlib.import_module


def test_a_rerun_measures_only_what_is_missing(script, tmp_path):
    saved, path = script("saved"), tmp_path / "new" / "speed.json"
    assert saved.Saved(path, machine="a").get("mlp", lambda: 1) == 1
    again = saved.Saved(path, machine="a")
    assert [again.get("mlp", lambda: 2), again.get("lenet", lambda: 3)] == [1, 3]
    assert json.loads(path.read_text()) == {"machine": "a", "results": {"mlp": 1, "lenet": 3}}


def test_results_of_two_machines_are_never_mixed(script, tmp_path):
    saved, path = script("saved"), tmp_path / "speed.json"
    saved.Saved(path, machine="a").put("mlp", 1)
    with pytest.raises(SystemExit, match="with machine 'a', and now it is 'b'"):
        saved.Saved(path, machine="b")


@pytest.mark.parametrize("cores", [1, 2, 3, 16, 64, 128])
def test_every_core_gets_as_many_clients(script, cores):
    for workload in script("workload").WORKLOADS.values():
        filled = workload.filling(cores)
        assert filled.cohort % cores == 0
        assert workload.cohort <= filled.cohort < workload.cohort + cores
        assert filled.cohort <= filled.clients


def test_the_time_limit_ends_the_block_and_its_processes():
    program = """
import subprocess
from time_limit import time_limit
with time_limit(0.01):
    child = subprocess.Popen(["sleep", "100"])
    child.wait()
    print("not stopped")
print(child.wait())
"""
    done = subprocess.run([sys.executable, "-c", program], cwd=BENCHMARKS, capture_output=True)
    assert done.stdout == b"-9\n"
    assert b"The time is up" in done.stderr


def side(speed):
    return {"speed": speed, "accuracy": 0.5, "first_round_seconds": 1}


@pytest.mark.parametrize(
    ("ours", "seconds", "workloads", "verdicts"),
    [
        (100, 60, ["a"], ["met.", "met.", "met."]),
        (99, 61, ["a"], ["not met, on a.", "not met, on a.", "not met."]),
        (100, 60, ["a", "b"], ["not known.", "not known.", "met."]),
    ],
)
def test_a_gpus_goal_is_met_only_on_every_workload(script, ours, seconds, workloads, verdicts):
    module = script("gpu_summary")
    results = {
        "a: ours": side(ours),
        "a: loop": side(10),
        "a: graphs": side(50),
        "a: vmap": {"error": "no batching rule"},
        module.PAPER: {"rounds": 200, "seconds": seconds, "first_round_seconds": 1},
    }
    lines = list(module.summary(results, workloads, ["loop", "graphs", "vmap"]))
    assert "  a, vmap, failed: no batching rule" in lines
    for line, verdict in zip(lines[-3:], verdicts, strict=True):
        assert line.partition(": ")[2].startswith(verdict)


def test_the_table_has_every_workload_and_shows_a_loss(script):
    ours = {"speed": 1500, "test_speed": 30, "first_round_seconds": 9.2, "peak_gigabytes": 0.71}
    theirs = {"speed": 2000, "test_speed": 20, "first_round_seconds": 4, "peak_gigabytes": 1}
    workloads = script("workload").WORKLOADS
    measured = {name: {"sides": {"ours": ours, "pytorch": theirs}} for name in workloads}
    _, *rows = beside_pytorch(SimpleNamespace(json=lambda _: {"results": measured}))
    expected = ["1,500", "2,000", "**0.75**", "1.50", "9 and 4", "0.7 and 1.0"]
    assert [row[1:] for row in rows] == [expected] * len(workloads)
