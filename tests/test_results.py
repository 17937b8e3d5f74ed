"""The committed runs, and the tables that the docs make of them."""

import json
import math
import shutil
from dataclasses import replace
from itertools import product
from operator import attrgetter, itemgetter
from pathlib import Path

import hypothesis
import hypothesis.strategies as st
import numpy as np
import pytest
from scipy import stats

import fedjax_act as fa
from experiments.keep import keep
from experiments.rebuild import full_size, normalizations
from experiments.rebuild.docs import rebuilt_files
from experiments.rebuild.runs import Results, Scores
from experiments.rebuild.verdicts import verdict
from fedjax_act.config.parts.privacy import usual_delta
from fedjax_act.config.presets import INIT_OPTIONS
from fedjax_act.report.intervals import Value
from fedjax_act.report.records import read_records
from fedjax_act.storage.resume import fixed_options
from fedjax_act.sweep.grid import read_sweep
from tests.runs import read

pytestmark = pytest.mark.quick

ROOT = Path(__file__).parents[1]
EXPERIMENTS = ROOT / "experiments"
RESULTS = EXPERIMENTS / "results"


def test_the_docs_hold_the_tables_that_the_runs_give():
    files = rebuilt_files(ROOT)
    # A picture's bytes depend on matplotlib's version.
    assert b"HardTanh" in files.pop(ROOT / "docs/activations.svg")
    assert ROOT / "docs/results/activations.md" in files
    for path, content in files.items():
        assert path.read_text("utf-8") == content.decode(), "Run python -m experiments.rebuild"


@pytest.mark.parametrize("folder", sorted(RESULTS.glob("claims/*")), ids=lambda path: path.name)
def test_a_studys_runs_are_those_of_its_sweep_file(folder):
    def identity(config):
        # A run records the noise that its budget gave it, and its delta.
        noise = {"dp_noise": None, "dp_delta": config.dp_delta or usual_delta(config)}
        noise = noise if config.dp_epsilon else {}
        options = fixed_options(config) | noise | dict.fromkeys(from_files)
        return config.rounds, config.dp_epsilon, *options.values()

    def setting(config):
        return identity(replace(config, seed=0, lr=1, server_lr=1))

    planned = read_sweep(EXPERIMENTS / "claims" / f"{folder.name}.toml", {})
    records = read_records([folder])[0]
    # The text and a pretrained encoder decide these, and a sweep file does not.
    from_files = ()
    if "vocabulary" in records[0].saved.about.get("input", {}):
        from_files = INIT_OPTIONS if planned[0].config.init else ("clients", "standardize")
        from_files += ("crop_padding", "flip")
    runs = [identity(run.config) for run in records]
    assert len(runs) == len(set(runs)) > 0
    if any(run.pick for run in records):  # Of each setting's candidates, one remains.
        rates = attrgetter("lr", "server_lr")
        picked = {setting(run.config): rates(run.config) for run in records}
        planned = [each for each in planned if picked[setting(each.config)] == rates(each.config)]
    assert set(runs) == {identity(point.config) for point in planned}


@pytest.mark.parametrize(
    ("norm", "batch"), [*product(normalizations.NAMES, normalizations.BATCHES), ("pn", 1)]
)
def test_each_rival_runs_at_its_best_rate_on_held_out_images(norm, batch):
    def runs(study):
        kept = map(fa.load_run, (RESULTS / "claims" / study).iterdir())
        return [r for r in kept if (r.config["norm"], r.config["batch_size"]) == (norm, batch)]

    tried = runs("small-batch-rates")
    assert {run.config["lr"] for run in tried} == set(normalizations.RATES)
    assert {run.config["dataset"] for run in tried} == {"heldout.npz"}
    winner = max(tried, key=lambda run: run.metrics[-1]["test_accuracy"])
    choice = itemgetter("lr", "pn_form")
    assert [choice(run.config) for run in runs("small-batch")] == [choice(winner.config)] * 3


def unfinished_copy(root, study, act, changes):
    """A kept run's first rounds, one for each of `changes` to its metrics. Gives those metrics."""
    run = shutil.copytree(RESULTS / f"claims/{study}/act={act}", root / f"claims/{study}/a")
    lines = read(run, "metrics.jsonl")[: len(changes)]
    records = [line | change for line, change in zip(lines, changes, strict=True)]
    (run / "metrics.jsonl").write_text("".join(json.dumps(r) + "\n" for r in records))
    (run / "summary.json").unlink(missing_ok=True)
    return records


def test_the_full_size_table_says_how_far_each_run_got(tmp_path):
    lines = unfinished_copy(tmp_path, "table-1", "hardtanh", [{}] * 20)
    scores = [100 * line["test_accuracy"] for line in lines]
    _, hardtanh, *others = full_size.accuracies(Results(tmp_path))
    ours = [f"{max(scores):.2f}", f"{max(scores) - 54.43:+.1f}", f"{scores[-1]:.2f}", "20 of 200"]
    assert hardtanh[1:] == ["HardTanh", "54.43", *ours]
    published = ("48.37", "52.58", "48.34", "50.02", "47.46", "10.00", "52.58", "51.23", "48.81")
    assert [row[2:4] for row in others] == [[figure, "Not run"] for figure in published]


def test_the_full_size_table_gives_a_diverged_run_no_accuracy(tmp_path):
    shutil.copytree(RESULTS / "claims/table-1/act=linear", tmp_path / "claims/table-1/a")
    [linear] = [row for row in full_size.accuracies(Results(tmp_path)) if row[1] == "Linear"]
    assert linear[2:] == ["10.00", "Diverged", "", "", "1 of 200"]


def test_devices_are_compared_over_the_rounds_that_both_have(tmp_path):
    for study, accuracies in {"table-1-cpu": [0.2, 0.3], "table-1": [0.25, 0.1, 0.9]}.items():
        unfinished_copy(tmp_path, study, "relu", [{"test_accuracy": a} for a in accuracies])
    _, *rows = full_size.devices(Results(tmp_path))
    assert rows == [["`released-code`", "ReLU", "2", "30.0", "25.0", "20.0"]]


def test_the_table_of_starts_shows_a_blow_up_that_has_passed(tmp_path):
    rounds = [(0.9, 0.2), (31.0, 0.4), (1.5, 0.3)]
    changes = [{"train_loss": loss, "test_accuracy": accuracy} for loss, accuracy in rounds]
    unfinished_copy(tmp_path, "full-step", "tanh", changes)
    _, tanh, *others = full_size.starts(Results(tmp_path))
    assert tanh == ["CPU", "`paper`", "Tanh", "31.0", "1.5", "40.0", "30.0", "3"]
    assert [row[3] for row in others] == ["Not run"] * 5


def test_the_results_hold_no_weights_and_no_machines_path():
    for path in (path for path in RESULTS.rglob("*") if path.is_file()):
        assert path.suffix in (".json", ".jsonl"), path
        assert '"/' not in path.read_text("utf-8"), path


def test_a_kept_run_opens_without_its_weights_and_its_machines_path(tmp_path):
    source = shutil.copytree(RESULTS / "niid-bench", tmp_path / "sweep") / "algorithm=fedavg"
    options = json.loads((source / "config.json").read_bytes()) | {"data_dir": str(tmp_path)}
    (source / "config.json").write_text(json.dumps(options))
    (source / "checkpoints").mkdir()
    kept = keep(source.parent, tmp_path / "study")[0]
    assert {path.name for path in kept.iterdir()} == {
        "config.json",
        "metrics.jsonl",
        "summary.json",
    }
    run = fa.load_run(kept)
    assert (run.config["data_dir"], run.metrics) == (None, fa.load_run(source).metrics)


def test_a_run_that_did_not_finish_is_never_left_out_of_a_table(tmp_path):
    shutil.copytree(RESULTS / "niid-bench", tmp_path / "study")
    (tmp_path / "study/algorithm=fedavg/summary.json").write_text('{"status": "diverged"}')
    results = Results(tmp_path)
    with pytest.raises(fa.InputError, match="is diverged"):
        results.runs("study", algorithm="fedavg")
    with pytest.raises(fa.InputError, match="not one a seed"):
        results.runs("study")


@hypothesis.given(seed=st.integers(0, 999), seeds=st.integers(2, 6), lead=st.floats(-5, 5))
def test_a_verdict_is_the_paired_t_tests(seed, seeds, lead):
    ours, theirs = np.random.default_rng(seed).normal([[lead], [0]], 1, (2, seeds))
    test = stats.ttest_rel(ours, theirs)
    expected = "holds" if test.statistic > 0 else "does not hold"
    shuffled = Scores(dict(reversed(list(enumerate(map(Value, theirs))))) | {99: Value(0.0)})
    difference = Scores(dict(enumerate(map(Value, ours)))) - shuffled
    assert verdict(difference) == (expected if test.pvalue < 0.05 else "cannot tell")


@pytest.mark.parametrize(
    ("values", "low", "high", "expected"),
    [
        ([0.1, 0.2, 0.3], -1, 1, "holds"),
        ([0.7, 0.8, 0.9], -1, 1, "cannot tell"),
        ([-1.4, -1.5, -1.6], -1, 1, "does not hold"),
        ([-1.4, -1.5, -1.6], -math.inf, 0, "holds"),
        ([9.0], 0, math.inf, "cannot tell"),
    ],
)
def test_a_claim_of_a_range(values, low, high, expected):
    assert verdict(Scores(dict(enumerate(map(Value, values)))), low, high) == expected
