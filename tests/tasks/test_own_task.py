"""A user's own task, from the example in the manual, through the commands."""

import csv
import re
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fedjax_act as fa
from fedjax_act.cli.main import execute
from tests.runs import read
from tests.tasks.own_tasks import Ordinal, WithPrecision

PAGE = (Path(__file__).parents[2] / "docs" / "tasks.md").read_text()
EXAMPLE = re.search(r"```python\n(.*?)```", PAGE, re.DOTALL)[1]


@pytest.fixture
def base(stripes):
    return {"preset": "quick", "dataset": stripes, "model": "mlp", "width": 8, "rounds": 3}


def test_the_manuals_task_goes_through_run_sweep_report_and_export(
    base, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    Path("ordinal.py").write_text(EXAMPLE)
    flags = [f"--{name}={value}" for name, value in base.items()]
    flags += ["--task=ordinal:Ordinal", "--validation=0.2", "--lr=0.005", "--rounds=12"]
    assert execute(["run", *flags, "--out=one"]) == 0
    run, data = fa.load_run("one"), fa.load_dataset(base["dataset"], validation=0.2)
    predicted = run.model(data).apply(run.variables, data.test["x"] / 255)
    assert predicted.shape == (len(data.test["y"]), 1)
    rmse = np.sqrt(np.mean((predicted[:, 0] - data.test["y"]) ** 2))
    assert run.summary["final_rmse"] == pytest.approx(rmse, rel=1e-4)
    assert rmse < 0.8 * data.test["y"].std()
    assert run.summary["best_rmse"] == min(line["test_rmse"] for line in run.metrics)
    told = capsys.readouterr().out
    assert f"Final RMSE {run.summary['final_rmse']:.4g}" in told
    assert "accuracy" not in told + str(run.summary) + str(run.metrics)

    Path("sweep.toml").write_text("[grid]\nweight_decay = [0, 3]\nseed = [0, 1]")
    assert execute(["sweep", "sweep.toml", *flags, "--out=grid"]) == 0
    assert all("final_rmse" in each for each in read(Path("grid"), "sweep.json")["runs"])
    Path("ordinal.py").unlink()  # Neither command needs the task's code.
    del sys.modules["ordinal"]
    assert execute(["export", "one"]) == 0
    assert read(Path("one/export"), "model.json")["outputs"] == 1
    assert execute(["report", "grid", "--compare=weight_decay", "--most-pictures=0"]) == 0
    rows = csv.DictReader(Path("grid/report-runs.csv").read_text().splitlines())
    reported = sorted(float(row["final"]) for row in rows)
    finals = sorted(row["final_rmse"] for row in fa.load_runs("grid").rows())
    assert reported == pytest.approx(finals, rel=1e-3)


def test_further_metrics_and_another_score_change_no_training(base, tmp_path):
    base |= {"validation": 0.2, "quiet": True}
    plain = fa.run(**base, out=tmp_path / "plain")
    own = fa.run(**base, task=WithPrecision(), score="loss", out=tmp_path / "own")
    assert own.config["task"] == "tests.tasks.own_tasks:WithPrecision"
    jax.tree.map(np.testing.assert_array_equal, own.variables, plain.variables)
    losses = [line["validation_loss"] for line in own.metrics]
    assert (own.summary["score"], own.summary["picked_round"]) == ("loss", 1 + np.argmin(losses))
    assert own.summary["final_accuracy"] == plain.summary["final_accuracy"]
    assert "client_precision_mean" in own.metrics[-1]
    with pytest.raises(fa.InputError, match="`task` was"):
        fa.run(resume=True, out=own.folder, task="classification", rounds=4)


def test_an_edit_to_a_metrics_helper_is_noticed(base, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    Path("edited.py").write_text(EXAMPLE)
    fa.run(**base | {"rounds": 1}, task="edited:Ordinal", lr=0.005, out="run", quiet=True)
    del sys.modules["edited"]
    Path("edited.py").write_text(EXAMPLE.replace("<= 1", "<= 2"))
    with pytest.raises(fa.InputError, match="code of edited:Ordinal has changed"):
        fa.run(resume=True, out="run", rounds=2, quiet=True)


class Shifted(fa.Classification):
    """Has a negative loss, and a score that is a percentage above 100."""

    score = "doubled"

    def loss(self, outputs, labels):
        return super().loss(outputs, labels) - 3

    def metrics(self):
        doubled = fa.Metric(lambda outputs, labels: 2.0 + 0 * labels, percent=True)
        return super().metrics() | {"doubled": doubled}


def test_a_task_is_not_held_to_what_holds_for_classification(base, tmp_path):
    base |= {"task": Shifted, "rounds": 1, "lr": 1e-9, "quiet": True}
    run = fa.run(**base, out=tmp_path / "plain")
    assert run.summary["final_accuracy"] < run.summary["chance_accuracy"]
    assert (run.summary["status"], run.summary["at_chance"]) == ("finished", False)
    assert "200.00" in (fa.write_report(run.folder, most_pictures=0) / "report.md").read_text()
    with pytest.warns(UserWarning, match="Diverged"):  # It would stand still in silence.
        fa.run(**base, algorithm="qfedavg", out=tmp_path / "fair")


def changed(**members):
    return type("Changed", (Ordinal,), members)


def with_metric(name, metric):
    return changed(score="loss", metrics=lambda self: {name: metric})


@pytest.mark.quick
@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"score": "acuracy"}, "Did you mean accuracy"),
        ({"task": Ordinal, "score": "accuracy"}, "The choices are loss, rmse, exact"),
        ({"task": Ordinal, "algorithm": "fedlc"}, "would ignore the loss"),
        ({"task": fa.Task}, "must define loss"),
        ({"task": "math:pi"}, "no fedjax_act.Task"),
        ({"task": changed(score="mae")}, "'mae', is none of loss, rmse"),
        ({"task": changed(outputs=lambda self, classes: 0)}, "outputs.* at least 1"),
        ({"task": changed(loss=lambda self, o, y: o.mean())}, "a row for each"),
        ({"task": changed(loss=lambda self, o, y: o)}, "one number for each sample"),
        ({"task": changed(loss=lambda self, o, y: (o - y[None]).mean(1))}, "the other samples"),
        ({"task": with_metric("m", fa.Metric(Ordinal().loss, chance=len))}, "two numbers"),
        ({"task": with_metric("m", len)}, "must be a fedjax_act.Metric"),
        ({"task": with_metric("<b>", fa.Metric(len))}, "cannot be called"),
        ({"task": with_metric("m", fa.Metric(lambda o, y: o.sum()))}, "a row for each"),
        ({"task": with_metric("m", fa.Metric(lambda o, y: jnp.abs(o)))}, "come to one number"),
    ],
)
def test_a_task_that_cannot_work_is_refused_before_anything_is_written(
    base, tmp_path, options, cause
):
    with pytest.raises(fa.InputError, match=cause):
        fa.run(**base, **options, out=tmp_path / "run", quiet=True)
    assert not (tmp_path / "run").exists()
