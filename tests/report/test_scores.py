"""Reports by a score other than accuracy, from runs that nothing trained."""

import json
from dataclasses import asdict

import numpy as np
import pytest
from matplotlib.figure import Figure
from scipy import stats

import fedjax_act as fa
from fedjax_act.cli.main import execute
from fedjax_act.config.presets import preset_config
from fedjax_act.report.cells import gather
from fedjax_act.report.figures import sections
from fedjax_act.report.records import read_records
from tests.report.test_report import rows, write_exact_last_test, write_run

pytestmark = pytest.mark.quick
ERRORS = {  # by seed and round
    "relu": [[0.09, 0.04, 0.050], [0.08, 0.05, 0.060], [0.09, 0.06, 0.070]],
    "tanh": [[0.03, 0.01, 0.021], [0.04, 0.02, 0.029], [0.03, 0.02, 0.040]],
}


def write_fit(folder, errors, name="rmse", higher_is_better=False, **options):
    """Writes a run of a user's task. Its loss is twice the error, and round 1 validates best."""
    folder.mkdir(parents=True)
    metrics = {
        "loss": {"higher_is_better": False, "percent": False},
        name: {"higher_is_better": higher_is_better, "percent": False},
    }
    config = {"task": "mine:Fit", "metrics": metrics, "task_score": name, "data_checksum": "0"}
    lines = [
        {
            "round": round,
            "train_loss": 1.0,
            "test_loss": error and 2 * error,
            f"test_{name}": error,
            f"validation_{name}": float(round),
            f"client_{name}_mean": 1234.56,
            f"client_{name}_deviation": 2e-6,
            f"client_{name}_worst_tenth": 12.3456,
        }
        for round, error in enumerate(errors, start=1)
    ]
    (folder / "config.json").write_text(json.dumps(config | {"rounds": len(errors)} | options))
    (folder / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    (folder / "summary.json").write_text('{"status": "finished"}')
    write_exact_last_test(folder, len(lines), metrics)


@pytest.fixture
def fits(tmp_path):
    for act, seeds in ERRORS.items():
        for seed, errors in enumerate(seeds):
            write_fit(tmp_path / f"{act}{seed}", errors, act=act, seed=seed)
    return tmp_path


def markdown(folder, **options):
    return (fa.write_report(folder, most_pictures=0, **options) / "report.md").read_text("utf-8")


def test_the_lower_error_is_best_picked_and_ahead(fits):
    text = markdown(fits)
    assert "RMSE (lower is better) on the test samples: the mean" in text
    assert "| relu | 0.06000 ± 0.02484 (3) | 0.05000 ± 0.02484 (3) |" in text
    assert "| tanh - relu | -0.03000 ± 0.00248 | -0.03333 ± 0.01434 | 3 | act=tanh |" in text
    assert "| relu | **1.000 ± 0.000** | 0.08667 ± 0.01434 | 3 |" in text
    assert "| relu | **1235 ± 0** | 2.000e-06 ± 0.000e+00 | **12.35 ± 0.00** |" in text
    assert "| mine:Fit | cifar10 |" in text
    assert "accuracy" not in (fits / "report.html").read_text("utf-8").lower()

    [difference] = rows(fits / "report-differences.csv")
    finals = [np.array(ERRORS[act])[:, -1] for act in ("tanh", "relu")]
    low, high = stats.ttest_rel(*finals).confidence_interval()
    assert float(difference["final_mean"]) == pytest.approx((low + high) / 2)
    assert float(difference["final_margin95"]) == pytest.approx((high - low) / 2)
    run = rows(fits / "report-runs.csv")[-1]
    columns = ("folder", "final", "best", "picked_round", "picked", "score")
    assert [run[name] for name in columns] == ["relu2", "0.07", "0.06", "1", "0.09", "rmse"]


def test_a_target_is_reached_from_above_and_is_no_percentage(fits):
    assert "## Rounds to reach RMSE 0.05" in markdown(fits, target=0.05)
    reached = [row["rounds_to_target"] for row in rows(fits / "report-runs.csv")]
    assert reached == ["1", "1", "1", "2", "2", ""]
    assert "| relu | **1.00 ± 0.00** | 3 of 3 |" in markdown(fits, target=5)
    with pytest.raises(fa.InputError, match="`target` must be a value of RMSE, as a plain number"):
        markdown(fits, target="5%")


def test_another_metric_can_judge(fits, capsys):
    assert execute(["report", str(fits), "--score=Loss", "--most-pictures=0"]) == 0
    assert float(rows(fits / "report.csv")[0]["final_mean"]) == pytest.approx(0.06)
    assert execute(["report", str(fits), "--score=rsme"]) == 2
    assert "Did you mean rmse?" in capsys.readouterr().err


def test_the_runs_own_score_judges_if_they_agree(tmp_path):
    write_run(tmp_path / "a", [0.5] * 200, **asdict(preset_config("released-code", score="loss")))
    text = markdown(tmp_path)
    assert "## Loss" in text and "## Published" not in text
    assert "## Published" in markdown(tmp_path, score="accuracy")
    write_run(tmp_path / "b", seed=1)
    with pytest.raises(fa.InputError, match=r"loss \(as in a\) and accuracy \(as in b\). Choose"):
        markdown(tmp_path)


def test_runs_that_lack_the_score_are_left_out(fits):
    write_run(fits / "classifier")
    with pytest.warns(UserWarning, match="has no RMSE are left out: 1, such as classifier"):
        markdown(fits, score="rmse")
    assert len(rows(fits / "report-runs.csv")) == 6


def test_tasks_are_compared_by_a_metric_that_they_share_but_never_by_loss(fits):
    write_fit(fits / "other", [0.5, 0.4, 0.3], task="mine:Huber")
    with pytest.warns(UserWarning) as warned:
        assert "| mine:Huber - mine:Fit | +0.2500 |" in markdown(fits, compare="task")
        markdown(fits, compare=["task", "act"], score="loss")
    assert [row["compared"] for row in rows(fits / "report-differences.csv")] == ["act"]
    assert "Each task has a loss of its own" in " ".join(str(each.message) for each in warned)


def test_one_name_with_two_directions_is_refused(fits):
    write_fit(fits / "other", [0.5], task="mine:Other", higher_is_better=True)
    with pytest.raises(fa.InputError, match="differ in direction or unit"):
        markdown(fits, score="rmse")


def test_a_last_score_that_is_not_finite_is_in_no_mean(fits):
    write_fit(fits / "overflow", [0.5, 0.4, None], seed=3)
    text = markdown(fits)
    assert "| relu | 0.06000 ± 0.02484 (3), 1 unscored |" in text
    assert "| overflow | unscored | 3 of 3 |  | Its last RMSE is not finite. |" in text


def test_a_curve_keeps_the_scores_unit_and_sign(tmp_path):
    write_fit(tmp_path / "run", [-3.0, 250.0], name="gain", higher_is_better=True)
    [picture] = sections(gather(*read_records([tmp_path])))[0].pictures
    picture.draw(figure := Figure())
    [axes] = figure.axes
    assert (axes.get_ylabel(), list(axes.lines[0].get_ydata())) == ("Test gain", [-3, 250])
    low, high = axes.get_ylim()
    assert low < -3 and high > 250


def test_a_metrics_name_stays_text(tmp_path):
    write_fit(tmp_path / "run", [0.5], name="=<b>&%")
    assert r"## =\<b\>\&%" in markdown(tmp_path)
    assert "<b>" not in (tmp_path / "report.html").read_text("utf-8")
    assert r"\caption{=\textless{}b\textgreater{}\&\%." in (tmp_path / "report.tex").read_text(
        "utf-8"
    )
    assert rows(tmp_path / "report.csv")[0]["score"] == "'=<b>&%"
