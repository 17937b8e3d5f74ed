"""FixBN through a whole run: BatchNorm until a round, and fixed statistics after it."""

from functools import partial

import chex
import jax
import numpy as np
import pytest

import fedjax_act as fa


@pytest.fixture
def run(stripes):
    options = {"preset": "quick", "dataset": stripes, "model": "mlp", "width": 4, "quiet": True}
    return partial(fa.run, **options, rounds=4)


def test_it_is_batchnorm_until_its_round_and_then_keeps_its_statistics(run, tmp_path):
    seen = []
    watch = [lambda progress: seen.append(progress.variables)]
    fixed = run(norm="fixbn", callbacks=watch, out=tmp_path / "fixbn")
    plain = run(norm="bn", rounds=2, out=tmp_path / "bn")
    assert fixed.config["fixbn_round"] == 2
    chex.assert_trees_all_close(seen[1], plain.variables, rtol=1e-4, atol=1e-5)
    chex.assert_trees_all_equal(seen[3]["batch_stats"], seen[1]["batch_stats"])
    for collection, before, after in (("batch_stats", 0, 1), ("params", 2, 3)):
        moved = jax.tree.map(np.not_equal, seen[before][collection], seen[after][collection])
        assert all(leaf.any() for leaf in jax.tree.leaves(moved))

    longer = fa.run(resume=True, out=tmp_path / "fixbn", rounds=8, quiet=True)
    chex.assert_trees_all_equal(longer.variables["batch_stats"], seen[1]["batch_stats"])


def test_a_round_beyond_the_run_is_said_to_have_no_effect(run, capsys):
    run(norm="fixbn", fixbn_round=4, dry_run=True, quiet=False)
    assert "Without effect on this run: `fixbn_round` 4" in capsys.readouterr().out


@pytest.mark.quick
def test_the_library_says_how_to_make_it():
    with pytest.raises(fa.InputError, match=r"frozen=state\.round"):
        fa.normalization("fixbn")
