"""Splits that come from a file, the pathological shards, and the validation split."""

import json

import hypothesis
import hypothesis.strategies as st
import jax
import numpy as np
import pytest

import fedjax_act as fa
from fedjax_act.data.clients import holdings_of
from tests.runs import assert_same_run, read


@pytest.fixture
def run(stripes, tmp_path):
    def run(name, **options):
        options = {"preset": "quick", "dataset": stripes, "model": "mlp", "width": 4} | options
        return fa.run(**{"rounds": 2} | options, out=tmp_path / name, quiet=True)

    return run


def test_a_runs_split_repeats_it_and_validation_picks_a_round(run, stripes, tmp_path):
    first = run("a", validation=0.2, rounds=4, lr=0.3)
    file = first.folder / "partition.json"
    second = run("b", validation=0.2, rounds=4, lr=0.3, partition=file, clients=7)
    assert second.config["clients"] == 20
    assert_same_run(second.folder, first.folder)

    whole, data = (fa.load_dataset(stripes, notify=len, validation=v) for v in (0, 0.2))
    used = np.sort(np.concatenate(read(first.folder, "partition.json")["rows"]))
    np.testing.assert_array_equal(
        np.delete(whole.train["x"], np.flatnonzero(data.in_train), 0), data.validation["x"]
    )
    assert data.in_train[used].all()
    scores = fa.evaluate(first.model(data), first.variables, data.validation)
    assert first.metrics[-1]["validation_loss"] == pytest.approx(float(scores["loss"]), rel=1e-4)
    best = first.metrics[np.argmax([line["validation_accuracy"] for line in first.metrics])]
    assert first.summary["picked_accuracy"] == best["test_accuracy"]
    report = fa.write_report(first.folder, out=tmp_path / "report", most_pictures=0)
    assert (
        f"{100 * best['test_accuracy']:.2f}" in (report / "report.md").read_text().split("picks")[1]
    )


@pytest.mark.quick
@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("[[0, 1], [1, 2]]", "row 1 repeats, in client 0 and 1"),
        ('{"al": [0], "bo": [603]}', "client bo has row 603, but .* run from 0 to 602"),
        ('{"al": [0], "al": [1]}', "names client al twice"),
        ("[[0, -1]]", "client 0 has -1"),
        ("[[0.5]]", "client 0 has 0.5"),
        ("[0, 1]", "client 0 has no list"),
        ("[[0], [1]", "not valid JSON"),
    ],
)
def test_a_bad_split_is_refused_before_anything_is_written(content, message, run, tmp_path):
    (path := tmp_path / "split.json").write_text(content)
    with pytest.raises(fa.InputError, match=message):
        run("out", partition=path)
    assert not (tmp_path / "out").exists()


def test_a_changed_split_is_not_resumed(run, tmp_path):
    (path := tmp_path / "split.json").write_text(json.dumps({"al": [5, 3], "bo": [9]}))
    assert read(run("out", partition=path).folder, "partition.json")["rows"] == [[5, 3], [9]]
    path.write_text(json.dumps({"al": [5], "bo": [9, 3]}))
    with pytest.raises(fa.InputError, match=r"content of .*split\.json has changed"):
        fa.run(resume=True, out=tmp_path / "out", rounds=3, quiet=True)


@pytest.mark.quick
@hypothesis.given(seed=st.integers(0, 99), clients=st.integers(1, 6), each=st.integers(1, 3))
def test_shards_deal_out_sorted_pieces(seed, clients, each):
    labels = np.random.default_rng(seed).permutation(np.arange(clients * each).repeat(4))
    split = fa.shard_split(jax.random.key(seed), labels, clients=clients, shards_per_client=each)
    holdings = holdings_of(split)
    assert sorted(np.concatenate(holdings)) == list(range(len(labels)))
    assert all(np.unique_counts(labels[rows]).counts.tolist() == [4] * each for rows in holdings)
