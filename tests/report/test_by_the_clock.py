"""The simulated time to a target, from runs that nothing trained."""

import json

import numpy as np
import pytest
from matplotlib.figure import Figure
from scipy import stats

from fedjax_act.report.cells import gather
from fedjax_act.report.figures import sections
from fedjax_act.report.records import read_records
from tests.report.test_report import report, rows, write_run

pytestmark = pytest.mark.quick
SLOWNESS = np.array([1.0, 3.0, 9.0])  # of each seed's clients
CURVE = [0.2, 0.4, 0.6, 0.8]
# Each method's options, and the seconds of its rounds under each seed.
METHODS = {
    "fedavg": ({}, 10 * SLOWNESS),
    "deadline": ({"deadline": 5}, np.array([5.0, 50.0, 60.0])),
    "oort": ({"selection": "oort"}, np.array([5.0, 5.2, 4.9]) * SLOWNESS),
    "fedbuff": ({"algorithm": "fedbuff"}, np.array([2.0, 2.1, 2.2]) * SLOWNESS),
}


@pytest.fixture
def study(tmp_path):
    for name, (options, seconds) in METHODS.items():
        for seed in range(3):
            folder = tmp_path / f"{name}{seed}"
            write_run(folder, CURVE, rounds=4, seed=seed, timing="lognormal:1", **options)
            path = folder / "metrics.jsonl"
            lines = map(json.loads, path.read_text().splitlines())
            lines = [line | {"clock": line["round"] * seconds[seed]} for line in lines]
            path.write_text("".join(json.dumps(line) + "\n" for line in lines))
    return tmp_path


def test_the_time_to_a_target_is_paired_by_seed_and_judged_by_its_ratio(study, capsys):
    report(study, "--target=55", "--most-pictures=0")
    by_run = {row["folder"]: row["seconds_to_target"] for row in rows(study / "report-runs.csv")}
    assert float(by_run["oort1"]) == pytest.approx(3 * 5.2 * 3)
    found = {row["compared"]: row for row in rows(study / "report-differences.csv")}
    for axis, name in {"algorithm": "fedbuff", "selection": "oort", "deadline": "deadline"}.items():
        ours, theirs = 3 * METHODS[name][1], 3 * METHODS["fedavg"][1]
        for column, scale in (("seconds_to_target", np.asarray), ("log_time_ratio", np.log)):
            low, high = stats.ttest_rel(scale(ours), scale(theirs)).confidence_interval()
            figures = [float(found[axis][f"{column}_{part}"]) for part in ("mean", "margin95")]
            assert figures == pytest.approx([(low + high) / 2, (high - low) / 2])
    first, second, third = capsys.readouterr().out.splitlines()[:3]
    assert first == (
        "By the clock, algorithm=fedbuff reaches 55% in 0.210 (0.186 to 0.236) of the time of "
        "algorithm=fedavg."
    )
    assert second.startswith("By the clock, selection=oort reaches 55% in 0.503")
    assert "final accuracy" in third


def test_without_a_target_the_verdict_says_that_the_times_differ(study, capsys):
    report(study)
    assert "times that differ 4.6-fold. --target compares" in capsys.readouterr().out


def test_a_run_without_a_clock_is_in_no_table_of_times(study):
    write_run(study / "plain", CURVE, rounds=4, algorithm="fedprox")
    report(study, "--target=55", "--most-pictures=0")
    text = (study / "report.md").read_text()
    times, rounds = text.partition("Simulated seconds to reach")[2].split("Rounds to reach")
    assert "fedprox" not in times and "fedprox" in rounds


def test_one_picture_has_every_method_at_the_times_that_all_its_seeds_span(study):
    [picture] = sections(gather(*read_records([study])))[0].pictures
    picture.draw(figure := Figure())
    [axes], [legend] = figure.axes, figure.legends
    labels = [text.get_text() for text in legend.get_texts()]
    assert labels == ["fedavg", "fedavg, deadline 5", "fedavg, selection oort", "fedbuff"]
    assert axes.get_xlabel() == "Simulated seconds"
    times, means = axes.lines[0].get_data()
    # These seeds span no common time, so the mean is by round.
    np.testing.assert_allclose(times, 10 * SLOWNESS.mean() * np.arange(1, 5))
    for folder in study.glob("*2"):
        (folder / "config.json").unlink()
    [picture] = sections(gather(*read_records([study])))[0].pictures
    picture.draw(figure := Figure())
    times, means = figure.axes[0].lines[0].get_data()
    np.testing.assert_allclose(times, np.linspace(30, 40, 4))
    np.testing.assert_allclose(means, (2 * times + 2 * times / 3) / 2)
