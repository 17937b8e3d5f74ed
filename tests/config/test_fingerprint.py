"""Results know which code made them."""

import json
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import optax
import pytest
from flax import nnx

import fedjax_act as fa
from fedjax_act.cli.main import execute
from fedjax_act.config.fingerprint import fingerprint
from fedjax_act.config.objects import name_object
from fedjax_act.config.presets import preset_config
from fedjax_act.config.user_code import UserCode
from fedjax_act.training.experiment import build_experiment
from tests.runs import contents, read

MINE = '''
import argparse, dataclasses, functools, json, pathlib
import flax.linen as nn, jax, jax.numpy as jnp, numpy as np, optax
import fedjax_act as fa
import helpers
from helpers import Block

GAIN, CALLS, SETTINGS = 1.0, [], {"width": 4, "seed": 0, "pull": 0.125}
ARGS, FACTORS, TABLE = argparse.Namespace(depth=1, rounds=5), [1.5], np.arange(4000.0)


@jax.custom_vjp
def through(x):
    return x


through.defvjp(lambda x: (x, None), lambda _, slope: (slope * 0.75,))


class Net(nn.Module):
    """A network."""

    classes: int
    shifts: tuple = dataclasses.field(default_factory=lambda: (0.375,))

    @nn.compact
    def __call__(self, x, train=False):
        import late

        CALLS.append(1)
        x = x.reshape(len(x), -1) * FACTORS[0] + self.shifts[0] + jnp.asarray(TABLE).mean()
        x = nn.remat(Block)(helpers.width(SETTINGS) * ARGS.depth)(x)  # first
        x = through(late.shift(helpers.squash(x, train)))
        scale = json.loads(pathlib.Path("scale.json").read_text())
        return GAIN * scale * nn.Dense(self.classes)(x)


class Pull(fa.Rule):
    def gradient(self, visit, params, gradient):
        return optax.tree.add_scale(gradient, helpers.pull(SETTINGS), params)


def unrelated():
    return 1
'''
HELPERS = """
import flax.linen as nn, jax, numpy as np
import fedjax_act as fa

def width(settings):
    return settings["width"]

def pull(settings):
    return settings["pull"]

def squash(x, train):
    return nn.tanh(x) * (0.9 if train else 0.8)

def in_numpy(rows):
    return np.median(rows, 0)

on_host = fa.Aggregator(
    lambda row: None, lambda s, *_: (jax.pure_callback(in_numpy, s.rows[0], s.rows), None)
)

class Block(nn.Module):
    width: int

    @nn.compact
    def __call__(self, x):
        return nn.Dense(self.width, kernel_init=nn.initializers.normal(0.3))(x) * 1.25
"""
FILES = {"mine.py": MINE, "helpers.py": HELPERS, "scale.json": "0.625"}
FILES["late.py"] = "def shift(x):\n    return x + 0.0625\n"
DATA = fa.load_dataset((np.arange(120.0).reshape(40, 3), np.arange(40) % 2), notify=len)
OWN = {"model": "mine:Net", "algorithm": "mine:Pull"}


@pytest.fixture
def write(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def write(old="", new=""):
        assert any(old in text for text in FILES.values())
        for name, text in FILES.items():
            Path(name).write_text(text.replace(old, new))
            sys.modules.pop(Path(name).stem, None)

    yield write
    write()


def checksums(**options):
    return build_experiment(preset_config("quick", **options or OWN), DATA).checksums


EDITS = {
    "GAIN * scale": "-GAIN * scale",
    "= 1.0,": "= 1.000001,",
    "[1.5]": "[2.5]",
    "arange(4000.0)": "arange(4000.0) + (np.arange(4000) == 2345)",
    "slope * 0.75": "slope * 0.7",
    "(0.375,)": "(0.5,)",
    '"width": 4': '"width": 5',
    '"pull": 0.125': '"pull": 0.25',
    "depth=1": "depth=2",
    "* 1.25": "* 1.5",
    "normal(0.3)": "normal(0.4)",
    "0.9 if": "0.7 if",
    "else 0.8": "else 0.7",
    "0.0625": "0.5",
    "0.625": "0.5",
}
HARMLESS = {
    "# first": "# other\n\n",
    "A network": "My network",
    "\n": "\r\n",
    "return 1": "return 3",
    '"seed": 0': '"seed": 1',
    "rounds=5": "rounds=6",
}


def test_every_edit_that_changes_a_result_counts_and_no_other(write):
    write()
    before, counted = checksums(), []
    for old, new in (EDITS | HARMLESS).items():
        write(old, new)
        counted += [old] * (checksums() != before)
    assert counted == list(EDITS)


def test_an_edit_behind_a_callback_counts(write):
    write()
    before = checksums(model="mlp", robust="helpers:on_host")
    assert checksums(model="mine:Net", robust="helpers:on_host")["robust"] == before["robust"]
    assert checksums(model="mlp", robust="helpers:on_host") == before  # Whatever else is loaded.
    write("np.median", "np.mean")
    assert checksums(model="mlp", robust="helpers:on_host") != before


def test_they_are_the_same_after_use_in_another_process_and_at_other_speed_settings(write):
    write()
    before = checksums()
    fa.run(preset="quick", dataset=DATA, **OWN, rounds=1, out="run", quiet=True)
    root = Path(__file__).parents[2]
    program = f"import sys; sys.path.append({str(root)!r}); import {__name__} as t"
    command = [sys.executable, "-c", f"{program}; print(t.checksums())"]
    other = subprocess.run(command, capture_output=True, text=True)
    assert other.stdout.strip() == str(before), other.stderr
    assert checksums(**OWN, feed="host", client_chunk=2, rounds=7, lr=0.3, seed=4) == before


def test_runs_of_edited_code_are_neither_pooled_nor_taken_as_done(write, stripes, capsys):
    write()
    Path("a.toml").write_text("[grid]\nseed = [0, 1]")
    options = {"preset": "quick", "dataset": stripes, "model": "mine:Net", "rounds": 1}
    options |= {"lr": 1e-6}
    fa.run_sweep("a.toml", out="grid", **options, seed=0)
    before = contents(Path("grid/run"))

    write("nn.tanh", "nn.sigmoid")
    with pytest.raises(fa.InputError, match=r"code of mine:Net has changed.*allow_changed_code"):
        fa.run_sweep("a.toml", out="grid", **options)
    for command in ("run --resume --out=grid/run --rounds=2", "export grid/run"):
        assert execute(command.split()) == 2
        assert "--allow-changed-code" in capsys.readouterr().err
    assert contents(Path("grid/run")) == before

    with pytest.warns(UserWarning, match="has changed"):
        fa.run_sweep("a.toml", out="grid", **options, allow_changed_code=True)
    with pytest.warns(UserWarning, match="2 versions of its code"):
        fa.write_report("grid", most_pictures=0)
    assert Path("grid/report.csv").read_text().count("mine:Net (code") == 2

    assert execute(["run", "--resume", "--out=grid/run", "--rounds=2", "--allow-changed-code"]) == 0
    old, new = read(Path("grid/run"), "config.json")["checksums"]["network"]
    assert old != new

    # Under other libraries, another program may be the same code or not.
    record = read(Path("grid/seed=1"), "config.json") | {"versions": {"jax": "0.1"}}
    record["checksums"]["network"] = ["program-other"]
    Path("grid/seed=1/config.json").write_text(json.dumps(record))
    runs = fa.run_sweep("a.toml", out="grid", **options, seed=1)
    assert runs.folders == [Path("grid/run~2")]
    assert "Trained again" in capsys.readouterr().out
    assert execute(["run", "--resume", "--out=grid/seed=1", "--rounds=2"]) == 0
    told = capsys.readouterr().err
    assert "an edit cannot be ruled out" in told
    assert "other versions: jax 0.1 and" in told


def test_settings_of_one_code_are_one_version_in_a_report(write, stripes):
    write()
    base = {"preset": "quick", "dataset": stripes, "algorithm": "mine:Pull", "rounds": 1}
    fa.run_sweep({"base": base | {"model": "mlp"}, "grid": {"width": [2, 3]}}, out="grid")
    assert "versions of" not in (fa.write_report("grid", most_pictures=0) / "report.md").read_text()


@pytest.mark.quick
@pytest.mark.parametrize(
    "make",
    [
        *(fa.top_k, fa.sign_flip, fa.centered_clip, fa.FedProx, optax.sgd, optax.adam),
        lambda value: lambda x: x * value,
        lambda value: partial(np.multiply, np.full(5000, value)),
        lambda value: fa.MLP(classes=2, norm=partial(fa.PopulationNorm, noise_variance=value)),
        lambda value: (lambda x: x + 2) if value > 0.1 else (lambda x: x * 2),
        lambda value: (lambda x: x[0, 1]) if value > 0.1 else (lambda x: x[1, 0]),
        lambda value: lambda x, *, slope=value: slope * x,
        lambda value: nnx.Sequential(nnx.Linear(2, 2, rngs=nnx.Rngs(0)), nnx.Dropout(value)),
    ],
)
def test_objects_are_known_by_their_settings(make):
    assert fingerprint(make(0.1)) == fingerprint(make(0.1)) != fingerprint(make(0.2))


@pytest.mark.quick
def test_objects_that_differ_only_in_a_global_get_different_names():
    code = UserCode()
    acts = [eval("lambda x: SLOPE * x", {"SLOPE": slope}) for slope in (1, 2, 1)]
    first, second, third = (name_object("act", act, code)["act"] for act in acts)
    assert first == third != second
