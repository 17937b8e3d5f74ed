"""Feeding rounds from the host gives the numbers of keeping everything on the device."""

import hypothesis
import hypothesis.strategies as st
import numpy as np
import pytest

import fedjax_act as fa
from fedjax_act.data import memory
from fedjax_act.storage import checkpoints
from fedjax_act.training import host_feed, tuning
from fedjax_act.training.client_store import HostTables, Written
from tests.runs import assert_same_run, read

CASES = {
    "scaffold": {"algorithm": "scaffold", "keep_momentum": True, "partition": "quantity"},
    "personal": {"algorithm": "fedbn", "norm": "pn", "validation": 0.1},
    "private": {"dp_noise": 0.1, "dp_seed": 0, "compression": "sign", "error_feedback": True},
}


@pytest.mark.parametrize("options", CASES.values(), ids=CASES)
def test_a_run_gives_the_same_numbers_wherever_its_data_is(options, stripes, tmp_path, monkeypatch):
    options = {"preset": "quick", "dataset": stripes, "model": "mlp", "width": 8} | options
    whole = fa.run(**options, rounds=7, out=tmp_path / "device", quiet=True)
    assert not read(whole.folder, "config.json")["device"]["host_feed"]

    # On so small a machine, everything is in mapped files.
    for module, name in (
        (memory, "_SMALL"),
        (memory, "_SHARE"),
        (checkpoints, "_LARGE"),
        (host_feed, "_TESTS_SHARE"),
    ):
        monkeypatch.setattr(module, name, 0)
    out = fa.run(**options, rounds=2, out=tmp_path / "host", quiet=True).folder
    assert read(out, "config.json")["device"]["host_feed"]
    drawn = {client for line in whole.metrics[:2] for client in line["clients"]}
    assert set(checkpoints.read(out / "checkpoints/2")["client_ids"]) == drawn | {-1}
    tables = [np.load(file) for file in out.glob("checkpoints/2/*.npy")]
    assert {len(table) for table in tables} == {len(drawn) + 1}
    for rounds, feed in ((3, "device"), (7, "host")):
        fa.run(resume=True, out=out, rounds=rounds, feed=feed, quiet=True)
    assert_same_run(out, whole.folder, 1e-5)


def test_tables_beyond_the_device_stay_on_the_host(stripes, monkeypatch, capsys):
    monkeypatch.setattr(tuning, "device_memory", lambda: 10**7)
    for algorithm, said in (("fedavg", False), ("scaffold", True)):
        fa.run(preset="quick", dataset=stripes, model="mlp", algorithm=algorithm, dry_run=True)
        assert ("The host keeps the data" in capsys.readouterr().out) == said


@pytest.mark.quick
@hypothesis.given(st.lists(st.sets(st.integers(0, 5), max_size=3), min_size=2, max_size=8))
def test_the_hosts_tables_are_those_of_each_round_while_later_ones_train(cohorts):
    everyone, plain = np.arange(6), [np.zeros(6)]
    tables = [HostTables.start([np.zeros(1)], np.array([-1]), 6, 3 * len(cohorts))]
    for round, cohort in enumerate(cohorts, 1):
        ids = np.array(list(cohort), int)[::-1]
        tables.append(tables[-1].after(Written(round, ids, [10.0 * round + ids])))
        plain.append(np.where(np.isin(everyone, ids), 10 * round + everyone, plain[-1]))
        for then, expected in zip(tables[-3:], plain[-3:], strict=True):
            np.testing.assert_array_equal(then.read(everyone.repeat(2))[0], expected.repeat(2))
    [rows], ids = tables[-3].settled()  # A checkpoint may be two rounds behind.
    assert dict(zip(ids, rows, strict=True)) == {-1: 0} | {
        n: v for n, v in enumerate(plain[-3]) if v
    }
    np.testing.assert_array_equal(tables[-1].read(everyone)[0], plain[-1])
