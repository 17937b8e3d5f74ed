"""Building and finding the compiled kernels, and doing without them."""

import ctypes
import shutil
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata

import pytest

from fedjax_act.cli.main import execute
from fedjax_act.nn.kernels import build
from tests.arrays import needs_kernels
from tests.runs import assert_same_run, finish, read, started


@pytest.fixture
def source(tmp_path, monkeypatch):
    """In the place of the real one, which takes seconds to compile."""
    folder = tmp_path / "source"
    folder.mkdir()
    (folder / "answer.h").write_text("#define ANSWER 1\n")
    (folder / "handlers.cc").write_text(
        '#include "answer.h"\n'
        'extern "C" __attribute__((visibility("default"))) int answer() { return ANSWER; }\n'
    )
    monkeypatch.setattr(build, "SOURCE", folder)
    monkeypatch.setenv(build.FOLDER_VARIABLE, str(tmp_path / "a folder [1]"))
    return folder


def answer():
    return ctypes.CDLL(str(build.find_or_build())).answer()


def test_a_binary_is_built_once_and_never_used_for_another_source(source):
    first = build.find_or_build()
    written = first.stat().st_mtime_ns
    assert (answer(), build.find_or_build().stat().st_mtime_ns) == (1, written)
    (source / "answer.h").write_text("#define ANSWER 2\n")
    assert answer() == 2


def test_nodes_that_share_a_folder_each_get_their_own(source, tmp_path, monkeypatch):
    # One command, whose idea of "native" differs from node to node.
    compiler = tmp_path / "compiler"
    compiler.write_text(f'#!/bin/sh\nexec {shutil.which("c++")} "$@" -D$FEATURE\n')
    compiler.chmod(0o755)
    monkeypatch.setenv("CXX", str(compiler))
    found = []
    for feature, jaxlib in (("OLD", "1"), ("NEW", "1"), ("NEW", "2"), ("OLD", "1")):
        monkeypatch.setenv("FEATURE", feature)
        monkeypatch.setattr(metadata, "version", lambda _, version=jaxlib: version)
        found.append(build.find_or_build())
    assert len(set(found)) == 3
    assert found[0] == found[3]


def test_half_a_binary_is_not_loaded(source):
    path = build.find_or_build()
    path.write_bytes(path.read_bytes()[:5000])
    assert answer() == 1


def test_builds_at_the_same_time_leave_one_whole_file(source):
    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(lambda _: answer(), range(6))) == [1] * 6
    assert len(list(build.kernel_folder().iterdir())) == 1


def test_a_failed_build_names_the_error(source):
    (source / "answer.h").write_text("#error no vectors here\n")
    with pytest.raises(build.BuildError, match="no vectors here"):
        build.find_or_build()
    assert list(build.kernel_folder().iterdir()) == []


@pytest.mark.parametrize("obstacle", ["no compiler", "no cache"])
def test_a_run_without_kernels_says_why_once_and_agrees(small, finished, tmp_path, obstacle):
    (tmp_path / "file").touch()
    settings, cause = {
        "no compiler": ({"CXX": "no-such-compiler"}, "no-such-compiler cannot be run"),
        "no cache": ({build.FOLDER_VARIABLE: str(tmp_path / "file/in")}, "cannot hold them"),
    }[obstacle]
    out, settings = tmp_path / "run", settings | {build.CHOICE_VARIABLE: "auto"}
    with started("run", *small, "--out", out, **settings) as process:
        assert finish(process).count(cause) == 1
    assert read(out, "config.json")["device"]["kernels"] == "jax"
    assert_same_run(out, finished, 2e-5)

    settings[build.CHOICE_VARIABLE] = "compiled"
    with started("run", *small, "--out", tmp_path / "refused", **settings) as process:
        assert cause in finish(process, 2)
    assert not (tmp_path / "refused").exists()


def test_a_sweep_without_kernels_says_why_once(small, tmp_path):
    (tmp_path / "grid.toml").write_text('[grid]\nact = ["relu", "tanh"]\n')
    flags = [flag for flag in small if not flag.startswith("--act")]
    settings = {"CXX": "no-such-compiler", build.CHOICE_VARIABLE: "auto"}
    with started("sweep", tmp_path / "grid.toml", *flags, "--out", tmp_path, **settings) as process:
        assert finish(process).count("no-such-compiler") == 1


@pytest.mark.parametrize("choice", [pytest.param("compiled", marks=needs_kernels), "jax"])
def test_the_variable_forces_a_path_and_the_folder_records_it(small, tmp_path, monkeypatch, choice):
    monkeypatch.setenv(build.CHOICE_VARIABLE, f" {choice.upper()}")
    assert execute(["run", *small, "--rounds=1", f"--out={tmp_path / 'run'}"]) == 0
    assert read(tmp_path / "run", "config.json")["device"]["kernels"] == choice


def test_another_value_is_refused(small, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv(build.CHOICE_VARIABLE, "compile")
    assert execute(["run", *small, f"--out={tmp_path / 'run'}"]) == 2
    assert "Did you mean compiled?" in capsys.readouterr().err
