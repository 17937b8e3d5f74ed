"""Results know which code made them."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

import fedjax_act as fa
from fedjax_act.cli.main import execute
from fedjax_act.config.fingerprint import fingerprint
from fedjax_act.config.options import Config
from fedjax_act.config.user_code import UserCode
from tests.runs import contents, read

MINE = '''
import argparse, functools
import flax.linen as nn
import helpers
from helpers import Block

GAIN, CALLS, SETTINGS = 1.0, [], {"width": 4, "seed": 0}
ARGS = argparse.Namespace(depth=1, rounds=5)


@functools.cache
def width():
    return SETTINGS["width"] * ARGS.depth


class Net(nn.Module):
    """A network."""

    classes: int
    rate: float = 0.5

    @nn.compact
    def __call__(self, x):
        """Its logits."""
        import late

        CALLS.append(1)
        x = Block(width())(x.reshape(len(x), -1))  # first
        return GAIN * nn.Dense(self.classes)(late.shift(helpers.squash(x)))


def unrelated():
    return 1
'''
HELPERS = """
import flax.linen as nn

def squash(x):
    return nn.tanh(x)

def unused():
    return 2

class Block(nn.Module):
    width: int

    def setup(self):
        self.dense = nn.Dense(self.width, use_bias=True)

    def __call__(self, x):
        return self.dense(x)
"""
FILES = {"mine": MINE, "helpers": HELPERS, "late": "def shift(x):\n    return x + 0.25\n"}


@pytest.fixture
def write(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def write(old="", new=""):
        assert any(old in text for text in FILES.values())
        for name, text in FILES.items():
            Path(f"{name}.py").write_text(text.replace(old, new))
            sys.modules.pop(name, None)

    yield write
    write()


def checksum():
    return UserCode().checksums(Config(model="mine:Net"))["model"]


@pytest.mark.quick
@pytest.mark.parametrize(
    ("old", "new", "counts"),
    [
        ("GAIN * nn", "-GAIN * nn", True),
        ("= 1.0,", "= 2.0,", True),
        ("float = 0.5", "float = 0.6", True),
        ('"width": 4', '"width": 5', True),
        ("depth=1", "depth=2", True),
        ("* ARGS", "+ ARGS", True),
        ("nn.tanh", "nn.relu", True),
        ("use_bias=True", "use_bias=False", True),
        ("0.25", "0.5", True),
        ("# first", "# other\n\n", False),
        ("Its logits", "The logits", False),
        ("A network", "My network", False),
        ("\n", "\r\n", False),
        ("return 1", "return 3", False),
        ("return 2", "return 3", False),
        ('"seed": 0', '"seed": 1', False),
        ("rounds=5", "rounds=6", False),
    ],
)
def test_which_edits_count(write, old, new, counts):
    write()
    before = checksum()
    write(old, new)
    assert (checksum() != before) == counts


def test_it_is_the_same_after_use_and_in_another_process(write, stripes):
    write()
    before = checksum()
    fa.run(preset="quick", dataset=stripes, model="mine:Net", dry_run=True, quiet=True)
    program = "import mine, fedjax_act.config.fingerprint as f; print(f.fingerprint(mine.Net))"
    other = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert before == checksum() == other.stdout[:16]


def test_runs_of_edited_code_are_neither_pooled_nor_taken_as_done(write, stripes, capsys):
    write()
    Path("a.toml").write_text("[grid]\nseed = [0, 1]")
    options = {"preset": "quick", "dataset": stripes, "model": "mine:Net", "rounds": 1}
    fa.run_sweep("a.toml", out="grid", **options, seed=0)
    before = contents(Path("grid/run"))

    write("nn.tanh", "nn.relu")
    with pytest.raises(fa.InputError, match=r"code of mine:Net has changed.*allow_changed_code"):
        fa.run_sweep("a.toml", out="grid", **options)
    assert execute(["run", "--resume", "--out=grid/run", "--rounds=2"]) == 2
    assert "--allow-changed-code" in capsys.readouterr().err
    assert contents(Path("grid/run")) == before

    with pytest.warns(UserWarning, match="has changed"):
        fa.run_sweep("a.toml", out="grid", **options, allow_changed_code=True)
    with pytest.warns(UserWarning, match="2 versions of its code"):
        fa.write_report("grid", most_pictures=0)
    assert Path("grid/report.csv").read_text().count("mine:Net (code") == 2

    assert execute(["run", "--resume", "--out=grid/run", "--rounds=2", "--allow-changed-code"]) == 0
    old, new = read(Path("grid/run"), "config.json")["checksums"]["model"]
    assert old != new == checksum()

    # A folder of format 1 has no checksum, and may have other versions.
    record = read(Path("grid/seed=1"), "config.json") | {"versions": {"jax": "0.1"}}
    del record["checksums"]
    Path("grid/seed=1/config.json").write_text(json.dumps(record))
    assert execute(["report", "grid", "--most-pictures=0"]) == 0
    assert "different versions: jax" in Path("grid/report.md").read_text()
    assert execute(["run", "--resume", "--out=grid/seed=1", "--rounds=2"]) == 0
    told = capsys.readouterr().err
    assert "is not recorded" in told
    assert "other versions: jax 0.1 and" in told


@pytest.mark.quick
@pytest.mark.parametrize("make", [fa.top_k, fa.sign_flip, fa.centered_clip, fa.FedProx])
def test_the_packages_own_objects_are_known_by_their_settings(make):
    assert fingerprint(make(0.1)) == fingerprint(make(0.1)) != fingerprint(make(0.2))
