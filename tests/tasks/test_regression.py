"""Regression against least squares and scikit-learn, and through the commands."""

import csv

import jax
import numpy as np
import pytest
from sklearn import metrics

import fedjax_act as fa
from fedjax_act.cli.main import execute
from tests.data.files import features, refusal, write_csv

X = features(200) * [1, 10, 0.1] + [0, 50, 0]
Y = (X @ [3000, -200, 9000] + 250_000 + np.random.default_rng(1).normal(0, 500, 200)).round(1)
IS_TEST = np.arange(200) % 4 == 0
PLAIN = {"task": "regression", "model": "linear", "participation": 1, "local_epochs": 1}
PLAIN |= {"momentum": 0, "weight_decay": 0, "batch_size": 150, "lr": 0.3, "quiet": True}


@pytest.fixture(scope="module")
def houses(tmp_path_factory):
    """The clients differ in size, and in their range of prices."""
    return write_csv(
        tmp_path_factory.mktemp("houses") / "houses.csv",
        **dict(zip(("rooms", "age", "slope"), X.T, strict=True)),
        target=Y,
        client=np.digitize(Y, np.quantile(Y, [0.15, 0.5])),
        split=np.where(IS_TEST, "test", "train"),
    )


def test_full_batch_steps_reach_least_squares_and_are_scored_in_the_targets_unit(houses, tmp_path):
    exact = {"aggregation": "samples", "server_lr": 1, "clip_norm": 0, "lr_milestones": []}
    run = fa.run(**PLAIN, **exact, dataset=houses, rounds=30, eval_every=30, out=tmp_path / "run")
    design = np.c_[X, np.ones(200)]
    expected = design[IS_TEST] @ np.linalg.lstsq(design[~IS_TEST], Y[~IS_TEST])[0]
    rows = run.encode(X[IS_TEST].tolist())
    np.testing.assert_allclose(run.model().apply(run.variables, rows)[:, 0], expected, atol=0.2)
    for name, measure in [
        ("rmse", metrics.root_mean_squared_error),
        ("mae", metrics.mean_absolute_error),
        ("r2", metrics.r2_score),
    ]:
        assert run.summary[f"final_{name}"] == pytest.approx(measure(Y[IS_TEST], expected), 1e-4)
    assert execute(["export", str(run.folder)]) == 0
    function = jax.export.deserialize((run.folder / "export/model.jaxexport").read_bytes())
    np.testing.assert_allclose(function.call(rows)[:, 0], expected, atol=0.2)


def test_personal_models_of_images_are_tuned_and_reported(tmp_path):
    images = np.random.default_rng(0).integers(256, size=(240, 3, 3), dtype=np.uint8)
    np.savez(tmp_path / "light.npz", x=images, y=images.mean((1, 2)))
    base = PLAIN | {"dataset": str(tmp_path / "light.npz"), "clients": 3, "alpha": 1, "rounds": 8}
    base |= {"algorithm": "ditto", "client_test": 0.2, "batch_size": 20}
    del base["lr"], base["quiet"]
    sweep = {"base": base, "grid": {"seed": [0, 1]}, "tune": {"lr": [1e-5, 0.05]}}
    fa.run_sweep(sweep, out=tmp_path / "sweep", quiet=True)
    assert execute(["report", str(tmp_path / "sweep"), "--most-pictures=0"]) == 0
    rows = list(csv.DictReader((tmp_path / "sweep/report-runs.csv").read_text().splitlines()))
    assert len(rows) == 2
    assert all(float(row["final"]) < 0.3 * images.mean((1, 2)).std() for row in rows)


@pytest.mark.quick
def test_measurements_are_refused_as_classes_with_the_way_to_read_them(houses):
    offered = refusal(houses, "measurements")
    data = fa.load_dataset(houses, task=offered["task"], notify=len)
    np.testing.assert_array_equal(data.test["y"], np.float32(Y[IS_TEST]))


@pytest.mark.quick
@pytest.mark.parametrize("cell", ["", "12 kg", "inf", "nan", "1e30"])
def test_a_target_that_is_no_number_is_refused_with_its_row(cell, tmp_path):
    path = write_csv(tmp_path / "a.csv", mass=X[:20, 0], target=[*Y[:5], cell, *Y[6:20]])
    refusal(path, "(row|line) [67]", task="regression")


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"attack": "label-flip", "attackers": 1}, "reverses the order of the classes"),
        ({"algorithm": "fedproto"}, "for tasks on classes"),
        ({"algorithm": "fedlc"}, "own form of the cross-entropy"),
        ({"score": "accuracy"}, "rmse"),
    ],
)
def test_what_has_no_meaning_is_refused(changes, reason, houses):
    with pytest.raises(fa.InputError, match=reason):
        fa.run(**PLAIN, **changes, dataset=houses, dry_run=True)


def test_a_private_run_is_told_the_targets_scale_and_exports_no_other(houses, tmp_path):
    private = PLAIN | {"dataset": houses, "dp_clip": 1, "dp_noise": 0.1, "rounds": 1}
    private |= {"input_columns": ["rooms", "slope"], "standardize": False}
    with pytest.raises(fa.InputError, match="target_scale"):
        fa.run(**private, dry_run=True)
    run = fa.run(**private, target_scale=[2.4e5, 1e4], out=tmp_path)
    assert run.summary["input"]["target"] == [2.4e5, 1e4]
