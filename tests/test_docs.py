"""The manual: the names and flags that it shows exist, its examples run, and it stays short."""

import contextlib
import csv
import doctest
import inspect
import io
import re
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import fedjax_act as fa
from fedjax_act.cli.main import execute
from tests import quadratics as q
from tests.runs import MAIN

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"
# The results and the reference, which have folders of their own, are not part of the manual.
MANUAL = [ROOT / "README.md", *sorted(set(DOCS.glob("*.md")) - {DOCS / "benchmarks.md"})]
USER_PAGES = [
    *(page for page in MANUAL if page.name != "contributing.md"),
    *sorted(DOCS.glob("reference/*.md")),
]
FLAG = re.compile(r"(?<![\w-])--[a-z][a-z0-9-]*")


def help_of(*command):
    with contextlib.redirect_stdout(io.StringIO()) as printed, contextlib.suppress(SystemExit):
        execute([*command, "--help"])
    return printed.getvalue()


@pytest.fixture(scope="module")
def flags():
    """Each command's flags: those with which a line of its help begins."""
    found = {}
    for command in re.findall(r"^  (\w+) ", help_of(), re.MULTILINE):
        entries = re.findall(r"^\W{0,3}(?:-h, )?(--\S+(?: --no-\S+)?)", help_of(command), re.M)
        found[command] = set(FLAG.findall(" ".join(entries)))
    return found


def test_the_manual_has_at_most_14000_words():
    assert sum(len(page.read_text("utf-8").split()) for page in MANUAL) <= 14_000


@pytest.mark.parametrize("page", USER_PAGES, ids=lambda page: page.name)
def test_each_name_that_a_page_shows_is_public(page):
    shown = set(re.findall(r"\bfa\.(\w+)", page.read_text("utf-8")))
    assert shown - {*fa.__all__, "__all__"} == set()


@pytest.mark.parametrize("page", USER_PAGES, ids=lambda page: page.name)
def test_each_flag_that_a_page_shows_exists(page, flags):
    text = page.read_text("utf-8")
    for command, arguments in re.findall(r"fedjax-act ([a-z]+) ([^`\n]*)", text):
        if given := set(FLAG.findall(arguments)):
            assert given - flags[command] == set(), command
    text = re.sub(r"^(#SBATCH|ray start) .*", "", text, flags=re.MULTILINE)  # Not our flags.
    assert set(FLAG.findall(text)) - set().union(*flags.values()) == set()


def example(heading, page):
    section = (DOCS / page).read_text("utf-8").partition(f"## {heading}\n")[2]
    return re.search(r"```python\n(.*?)```", section, re.DOTALL)[1]


def run_example(heading, page="library.md"):
    names = {}
    exec(example(heading, page), names)
    return names


def test_the_examples_of_a_model_and_an_activation(stripes, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    Path("mine.py").write_text(
        "".join(example(h, "extending.md") for h in ("A model", "An activation"))
    )
    flags = ["--preset=quick", f"--dataset={stripes}", "--rounds=5", "--out=run"]
    assert execute(["run", "--model=mine:Net", "--act=mine.py:snake", "--norm=pn", *flags]) == 0
    run, data = fa.load_run("run"), fa.load_dataset(stripes)
    assert run.summary["final_accuracy"] > 0.9
    scores = fa.evaluate(run.model(data), run.variables, data.test)
    assert scores["loss"] == pytest.approx(run.metrics[-1]["test_loss"], rel=1e-4)


def test_the_examples_of_an_nnx_model_and_a_transform(stripes, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = run_example("An NNX model", "extending.md")["Small"]
    half = run_example("A transform, an aggregator or an attack", "extending.md")["half"]
    run = fa.run(preset="quick", dataset=stripes, model=model, compression=half, rounds=20)
    assert run.summary["final_accuracy"] > 0.9
    assert 2 * run.metrics[0]["bytes_up"] == run.metrics[0]["bytes_down"]


def test_the_example_of_privacy():
    names = run_example("In the library", "privacy.md")
    assert 7.9 < fa.epsilon_spent(names["privacy"].noise, **names["account"]) <= 8
    scores = fa.evaluate(names["model"], names["state"].variables, names["digits"].test)
    assert scores["accuracy"] > 0.6


def test_the_example_of_an_algorithm_finds_the_true_optimum():
    feddyn = run_example("An algorithm", "extending.md")["feddyn"]
    algorithm = feddyn(q.loss, 0.1, batch_size=12, epochs=30, aggregation="samples")
    state = q.scanned(algorithm, cohorts=np.tile(q.COHORTS, (30, 1)))
    pull = q.SIZES[:, None] * q.CURVATURES
    optimum = (pull * q.CENTRES).sum(0) / pull.sum(0)
    np.testing.assert_allclose(q.weights(state.variables), optimum, atol=1e-4)


def test_the_example_of_a_personal_method_is_short_and_leaves_the_shared_model_alone(
    stripes, tmp_path
):
    place = "A method of your own", "personal-models.md"
    assert len(example(*place).splitlines()) < 30
    (tmp_path / "pupil.py").write_text(example(*place))
    options = {"preset": "quick", "dataset": stripes, "model": "linear", "rounds": 12, "lr": 0.1}
    own = fa.run(**options, algorithm=f"{tmp_path}/pupil.py:Pupil", out=tmp_path / "own")
    plain = fa.run(**options, out=tmp_path / "plain")
    np.testing.assert_allclose(own.metrics[-1]["test_loss"], plain.metrics[-1]["test_loss"], 1e-5)
    assert own.summary["by_clients"]
    assert own.summary["final_accuracy"] > 0.9


def test_the_example_of_a_timing_and_a_selection(stripes, tmp_path):
    (tmp_path / "hurried.py").write_text(example("Selection", "clock.md"))
    options = {"preset": "quick", "dataset": stripes, "model": "linear", "participation": 0.1}
    options |= {"rounds": 60, "eval_every": 60, "timing": f"{tmp_path}/hurried.py:seconds"}
    plain = fa.run(**options, out=tmp_path / "plain")
    own = fa.run(**options, selection=f"{tmp_path}/hurried.py:Fastest", out=tmp_path / "own")
    assert own.summary["clock"] < plain.summary["clock"]


def test_the_example_of_an_asynchronous_loop():
    names = run_example("In your own loop", "reference/clock.md")
    assert (np.diff(names["seconds"]) >= 0).all() and names["staleness"].max() > 3
    scores = fa.evaluate(names["model"], names["state"].variables, names["digits"].test)
    assert scores["accuracy"] > 0.85


def test_the_example_of_a_run_and_its_callback(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = run_example("Runs and sweeps")
    exec(example("Callbacks", "library.md"), names)
    assert [row["act"] for row in names["rows"]] == ["relu", "tanh"]
    *before, last = names["stopped"].metrics
    assert max(line["test_accuracy"] for line in before) <= 0.5 < last["test_accuracy"]
    assert last["train_accuracy"] > 0.4


def test_the_tutorial_from_an_idea_to_a_table(tmp_path):
    """Its files and commands, as they stand, but with fewer rounds and filters."""
    text = (DOCS / "tutorial.md").read_text("utf-8")
    files = dict(re.findall(r"`([\w.]+)`:\n\n```(?:python|toml)\n(.*?)```", text, re.DOTALL))
    commands = re.findall(r"^fedjax-act (.*)", text, re.MULTILINE)
    assert sum(len(content.splitlines()) for content in files.values()) + len(commands) < 40
    for name, content in files.items():
        (tmp_path / name).write_text(content)
    for command in commands:
        smaller = [] if command.startswith("report") else ["--rounds=2", "--width=4"]
        process = [sys.executable, "-c", MAIN, *command.split(), *smaller]
        result = subprocess.run(process, cwd=tmp_path, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
    runs = fa.load_runs(tmp_path / "runs/study")
    assert sum("distillation_gap" in row for row in runs.rows()) == len(runs) / 2 == 6
    latex = (tmp_path / "runs/study/report.tex").read_text()
    assert len(re.findall(r"(Distil|fedprox) - fedavg & \S+ \$\\pm\$ .* & 3 &", latex)) == 3


def test_the_tutorial_from_four_hospitals_to_a_report(tmp_path, monkeypatch):
    """Its command, as it stands, but with less training, on made-up files of the same form."""
    monkeypatch.chdir(tmp_path)
    Path("hospitals").mkdir()
    text = (DOCS / "tutorial-hospitals.md").read_text("utf-8")
    names = re.findall(r"`processed\.(\w+)\.data`", text)
    random = np.random.default_rng(0)
    for name in names:
        diagnosis = random.integers(1, 5, 60) * (np.arange(60) % 2)
        cells = (random.normal(size=(60, 13)) + (diagnosis > 0)[:, None]) * np.logspace(0, 3, 13)
        cells = np.where(random.random(cells.shape) < 0.1, "?", cells.round(1).astype(str))
        np.savetxt(f"hospitals/processed.{name}.data", np.c_[cells, diagnosis], "%s", ",")
    [command] = re.findall(r"^fedjax-act (.*)", text, re.MULTILINE)
    smaller = "--rounds=4 --seeds=2 --acts relu tanh --rates 0.03 0.1"
    assert execute([*command.split(), *smaller.split()]) == 0
    assert "Each client" in Path("runs/heart/report.html").read_text("utf-8")
    with Path("runs/heart/report-clients.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    assert sorted(row["client"] for row in rows) == sorted(names * 4)
    assert np.mean([float(row["auc"]) for row in rows]) > 80


@pytest.mark.parametrize("name", sorted(set(fa.__all__) - {"__version__"}))
def test_each_public_name_has_a_docstring_whose_example_runs(name):
    value, names = getattr(fa, name), {"fa": fa, "jax": jax, "jnp": jnp, "np": np, "optax": optax}
    assert value.__doc__
    assert not value.__doc__.startswith(f"{name}(")  # A dataclass makes that one up.
    examples = doctest.DocTestParser().get_doctest(inspect.getdoc(value), names, name, None, 0)
    assert not doctest.DocTestRunner().run(examples).failed


def test_the_example_of_a_whole_run_under_vmap():
    names = run_example("A whole run under jit, vmap and scan")
    losses = np.asarray(names["infos"].train_loss)
    assert losses.shape == (2, 20)
    assert (losses[:, -1] < losses[:, 0] / 2).all()
    assert losses[0, -1] != losses[1, -1]
    assert names["accuracy"].min() > 0.7


def test_the_example_of_ones_own_loss():
    names = run_example("Your own loss")
    np.testing.assert_allclose(names["state"].variables["params"], [2, -3], atol=1e-3)


def test_the_example_of_pn_in_ones_own_model():
    names = run_example("In your own model", "population-normalization.md")
    assert names["scores"]["accuracy"] > 0.85
    assert np.median(np.abs(names["residuals"]["PopulationNorm_0"]["square"])) < 0.2


def test_the_example_of_a_saved_run(finished, tmp_path, monkeypatch):
    shutil.copytree(finished, tmp_path / "runs/mine")
    monkeypatch.chdir(tmp_path)
    names = run_example("A saved run")
    assert len(names["losses"]) == 6
    assert names["scores"]["loss"] == pytest.approx(names["run"].metrics[-1]["test_loss"], rel=1e-5)


def test_the_example_of_the_analyses():
    names = run_example("In your own code", "analyses.md")
    assert 0.5 < names["similarity"]["conv3"][0, 1] < 1
    assert names["distances"]["head"].shape == (4, 4)
    assert names["surface"][1, 1] == pytest.approx(float(names["loss"](names["params"])), rel=1e-5)
