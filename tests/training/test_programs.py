"""Programs that runs share within a command, and traces that commands keep for later ones."""

import hashlib
import os
import pickle
import sys
import time
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import jax
import numpy as np
import optax
import pytest

from fedjax_act.config import user_code
from fedjax_act.config.config import Config
from fedjax_act.config.parts.data import load_data
from fedjax_act.nn.kernels.build import kernel_choice
from fedjax_act.training import programs, trace_cache
from fedjax_act.training.compiled import CompiledRound
from fedjax_act.training.experiment import build_experiment
from fedjax_act.training.traces import call_trace, make_trace
from tests.runs import assert_same_run, started

ARGUMENTS = {"used": np.arange(3.0, dtype=np.float32), "unused": np.int32(1)}


@pytest.fixture
def table(tmp_path):
    """Returns a maker of experiments on data from which each seed holds out other rows."""
    random = np.random.default_rng(0)
    rows = random.normal(5, 3, (60, 4)).astype(np.float32)
    np.savez(tmp_path / "rows.npz", x=rows, y=np.arange(60) % 2)
    usual = Config(dataset=str(tmp_path / "rows.npz"), model="linear", partition="iid", clients=2)

    def experiment(code=None, **changes):
        config = replace(usual, participation=1, **changes)
        return build_experiment(config, load_data(config), code=code)

    return experiment


@pytest.fixture
def package(monkeypatch, tmp_path, request):
    """Allows the cache in an empty folder, and returns a file of the code that it depends on."""
    name = "jax_compilation_cache_dir"
    request.addfinalizer(partial(jax.config.update, name, jax.config.values[name]))
    jax.config.update(name, str(tmp_path / "kept"))
    (tmp_path / "library").mkdir()
    (tmp_path / "library/code.py").write_text("rate = 1")
    monkeypatch.setitem(sys.modules, "library", SimpleNamespace(__path__=[tmp_path / "library"]))
    monkeypatch.setattr(trace_cache, "_TRACED_PACKAGES", ("library", "fedjax_act", "optax"))
    monkeypatch.setattr(trace_cache, "IMPORTED_AT", time.time() + 3600)
    monkeypatch.setattr(trace_cache, "_starter", "a test")
    monkeypatch.setattr(user_code, "_imported", set())
    request.addfinalizer(trace_cache._installed_code.cache_clear)
    return tmp_path / "library/code.py"


def doubled(key, values):
    return optax.TraceState(2 * values["used"]), jax.random.fold_in(key, 1)


def is_traced_by_a_new_process(identity="a program"):
    trace_cache._installed_code.cache_clear()
    made, key = [], jax.random.key(0)

    def trace():
        made.append(make_trace(doubled, (key, ARGUMENTS)))
        return made[0]

    state, next_key = jax.jit(partial(call_trace, trace_cache.kept_trace(identity, trace)))(
        key, ARGUMENTS
    )
    assert (state.trace.tolist(), next_key) == ([0, 2, 4], jax.random.fold_in(key, 1))
    return bool(made)


def test_a_trace_holds_its_large_constants():
    table = np.arange(1000, dtype=np.float32)
    trace = make_trace(lambda x: x * table, (np.float32(2),))
    np.testing.assert_array_equal(jax.jit(partial(call_trace, trace))(np.float32(3)), 3 * table)


def first_test(experiment):
    compiled = CompiledRound(experiment)
    placed = compiled.to_devices(compiled.initial_state(experiment), experiment.inputs)
    [trained], _ = compiled.train_round([placed])
    return jax.device_get(compiled.test(trained.state, placed.inputs).server["test"]["loss"])


def test_a_trace_serves_until_the_code_is_edited(package):
    assert [is_traced_by_a_new_process() for _ in range(2)] == [True, False]
    assert is_traced_by_a_new_process("another program")
    before = package.stat()
    package.write_text("rate = 2")
    os.utime(package, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert [is_traced_by_a_new_process() for _ in range(2)] == [True, False]


def test_code_that_was_edited_after_its_import_keeps_nothing(package, monkeypatch, tmp_path):
    monkeypatch.setattr(trace_cache, "IMPORTED_AT", package.stat().st_ctime - 0.5)
    assert is_traced_by_a_new_process()
    assert not (tmp_path / "kept/traces").exists()


def test_python_and_a_users_module_never_get_a_kept_trace(package, monkeypatch):
    assert is_traced_by_a_new_process()
    with monkeypatch.context() as patch:
        patch.setattr(trace_cache, "_starter", None)
        assert is_traced_by_a_new_process()
    assert not is_traced_by_a_new_process()
    user_code.UserCode().find("act", "math:tanh")
    assert is_traced_by_a_new_process()


def test_a_damaged_or_foreign_file_is_replaced(package, tmp_path):
    assert is_traced_by_a_new_process()
    [path] = (tmp_path / "kept/traces").iterdir()
    path.write_bytes(path.read_bytes()[:-9])
    assert [is_traced_by_a_new_process() for _ in range(2)] == [True, False]
    foreign = pickle.dumps(partial(print, "no trace"))
    path.write_bytes(hashlib.sha256(foreign).digest() + foreign)
    assert is_traced_by_a_new_process()


def test_the_cache_keeps_the_newest_within_its_limit(package, monkeypatch, tmp_path):
    assert is_traced_by_a_new_process("first")
    [path] = (tmp_path / "kept/traces").iterdir()
    os.utime(path, (0, 0))
    monkeypatch.setattr(trace_cache, "_MOST_BYTES", 1.5 * path.stat().st_size)
    found = [is_traced_by_a_new_process(name) for name in ("second", "second", "first")]
    assert found == [True, False, True]


def test_another_seed_shares_the_programs_and_gets_its_own_numbers(table, package, monkeypatch):
    first = table(seed=1)
    with monkeypatch.context() as patch:
        patch.setattr(trace_cache, "_starter", None)
        alone = first_test(table(seed=2, lr=0.3))
    assert first.scaling != table(seed=2).scaling
    assert not np.array_equal(first_test(first), alone)
    monkeypatch.setattr(programs, "make_trace", lambda *_: pytest.fail("It was traced again."))
    np.testing.assert_array_equal(first_test(table(seed=2, lr=0.3)), alone)  # from the disk
    monkeypatch.setattr(programs, "kept_trace", None)
    np.testing.assert_array_equal(first_test(table(first.code, seed=2, lr=0.3)), alone)


def test_a_second_command_finds_the_traces_of_the_first(table, tmp_path):
    flags = f"--dataset={table().config.dataset}", "--model=linear", "--clients=2", "--rounds=2"
    files = []
    for name in ("first", "second"):
        command = "run", *flags, "--participation=1", f"--out={tmp_path / name}"
        with started(*command, JAX_COMPILATION_CACHE_DIR=str(tmp_path / "kept")) as process:
            assert process.wait() == 0, process.stderr.read()
        files.append({path: path.stat().st_ino for path in (tmp_path / "kept/traces").iterdir()})
    assert (len(files[0]), files[1]) == (3, files[0])
    assert_same_run(tmp_path / "second", tmp_path / "first")


def test_no_value_of_the_data_reaches_a_program(table):
    def texts(experiment):
        inputs, splits = experiment.inputs, experiment.dataset.splits
        start = jax.jit(experiment.initial_state).lower(jax.random.key(0), inputs, splits["train"])
        round = jax.jit(experiment.round).lower(start.out_info, inputs, splits["train"])
        test = jax.jit(experiment.evaluate).lower(start.out_info, inputs, splits)
        return [each.as_text() for each in (start, round, test)]

    options = {"model": "mlp", "width": 4, "norm": "pn", "algorithm": "fedper", "validation": 0.2}
    assert texts(table(seed=1, **options)) == texts(table(seed=2, **options))


def test_whatever_a_program_depends_on_changes_its_identity(table, monkeypatch):
    def identity(experiment, name="round", arguments=ARGUMENTS):
        return programs.identity_of(experiment, name, [arguments])

    usual = table()
    found = [identity(usual), identity(usual, "test"), identity(table(weight_decay=0, momentum=0))]
    found.append(identity(replace(usual, given_tuning=replace(usual.tuning, eval_batch_size=3))))
    for other in (np.zeros(4, np.float32), np.zeros(3, np.int32), None):
        found.append(identity(usual, arguments=ARGUMENTS | {"used": other}))
    with jax.default_matmul_precision("bfloat16"):
        found.append(identity(usual))
    monkeypatch.setenv("FLAX_ANYTHING", "1")
    found.append(identity(usual))
    if programs.uses_kernels():
        with kernel_choice("jax"):
            found.append(identity(usual))
    assert len(set(found)) == len(found)
