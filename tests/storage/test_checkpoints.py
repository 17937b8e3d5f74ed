import shutil
from dataclasses import replace

import chex
import jax
import numpy as np
import optax
import pytest

import fedjax_act as fa
from fedjax_act.cli.main import execute
from fedjax_act.storage import checkpoints
from fedjax_act.storage.client_rows import rows_by_client
from tests.runs import assert_same_run, contents

pytestmark = pytest.mark.quick


def state_after(rounds):
    return fa.State(
        variables={"params": {"w": np.arange(5, dtype=np.float32) * rounds}},
        round=np.array(rounds, np.int32),
        diverged=np.False_,
        key=np.zeros(2, np.uint32),
        server_optimizer_state=(np.ones(3),),
        client_optimizer_state=None,
    )


@pytest.mark.parametrize(
    "name", ["lr[0.1]", "**", "a\\b", "gs:", "a.__lock", "a?#%20 é", "line\nbreak", "\udcff"]
)
def test_any_path_works(tmp_path, name):
    folder = tmp_path / name / "run"
    checkpoints.save(folder, state_after(1))
    checkpoints.keep(folder, state_after(1))
    checkpoints.save(folder, state_after(2))
    for round in (1, 2):
        restored = checkpoints.restore(checkpoints.find(folder, round), state_after(0))
        chex.assert_trees_all_equal(restored, state_after(round))
    assert list(tmp_path.iterdir()) == [tmp_path / name]
    assert (folder / "checkpoints/2/manifest.ocdbt").exists()


def test_one_that_cannot_be_read_back_replaces_no_good_one(tmp_path, monkeypatch):
    checkpoints.save(tmp_path, state_after(1))
    with monkeypatch.context() as patch:
        # The arrays are lost on their way to the disk.
        patch.setattr(checkpoints, "_sync", lambda path: path.match("d/*") and path.write_text(""))
        with pytest.raises(OSError, match="Could not write"):
            checkpoints.save(tmp_path, state_after(2))
    restored = checkpoints.restore(checkpoints.newest(tmp_path), state_after(0))
    chex.assert_trees_all_equal(restored, state_after(1))


def test_no_flipped_bit_changes_what_is_restored(tmp_path):
    random = np.random.default_rng(0)
    state = replace(state_after(1), variables={"params": {"w": random.random(300, np.float32)}})
    checkpoints.save(tmp_path, state)
    path, named = checkpoints.newest(tmp_path), 0
    for file in sorted(filter(lambda file: file.is_file(), path.rglob("*"))):
        whole = file.read_bytes()
        for place in random.integers(len(whole), size=3) if whole else ():
            file.write_bytes(whole[:place] + bytes([whole[place] ^ 4]) + whole[place + 1 :])
            try:
                with checkpoints.quiet_failures():
                    chex.assert_trees_all_equal(checkpoints.restore(path, state), state)
            except fa.InputError as error:
                named += "is damaged" in str(error)
        file.write_bytes(whole)
    assert named >= 6


def test_states_that_change_places_are_matched_by_name(tmp_path):
    def state(*states):
        return replace(state_after(1), server_optimizer_state=states)

    trace, ema = optax.TraceState(np.ones(3)), optax.EmaState(np.array(1), np.zeros(3))
    count = optax.ScaleByScheduleState(np.array(7))
    checkpoints.save(tmp_path, state(trace, ema, count))
    path = checkpoints.newest(tmp_path)
    swapped = state((count,), ema, trace)
    chex.assert_trees_all_equal(checkpoints.restore(path, swapped), swapped)
    with pytest.raises(fa.InputError, match=r"does not fit.*: nu of the server optimizer state"):
        checkpoints.restore(path, state(optax.ScaleByRmsState(np.ones(3)), ema, count))


def test_one_that_orbax_left_unmerged_under_brackets_is_recovered(small, finished, tmp_path):
    folder = tmp_path / "lr[0.1]" / "a"
    assert execute(["run", *small, "--rounds=2", f"--out={folder}"]) == 0
    path = checkpoints.newest(folder)
    stored = checkpoints.read(path)
    # Only format 1 was ever written so. It has a row for every client.
    rows = rows_by_client(stored.pop("client_ids"), 20)
    stored["clients"] = jax.tree.map(lambda table: table[rows], stored["clients"])
    del stored["format"]
    shutil.rmtree(path)
    checkpoints._checkpointer().save(path, jax.device_get(stored))
    assert not (path / "manifest.ocdbt").exists()

    before = contents(folder)
    chex.assert_trees_all_equal(fa.load_run(folder).variables, stored["variables"])
    assert contents(folder) == before
    assert execute(["run", "--resume", "--rounds=6", f"--out={folder}"]) == 0
    assert_same_run(folder, finished)


def test_the_newest_is_read_while_a_run_replaces_it(tmp_path, monkeypatch):
    """Each read is overtaken once: before its copy is made, and while Orbax reads."""
    checkpoints.save(tmp_path, state_after(1))
    for owner, name in ((shutil, "copytree"), (checkpoints, "_load")):
        usual, newer = getattr(owner, name), int(checkpoints.newest(tmp_path).name) + 1

        def overtaken(*args, owner=owner, name=name, usual=usual, newer=newer, **keywords):
            monkeypatch.setattr(owner, name, usual)
            checkpoints.save(tmp_path, state_after(newer))
            return usual(*args, **keywords)

        monkeypatch.setattr(owner, name, overtaken)
        round, variables = checkpoints.read_model(tmp_path)
        assert round == 2
        chex.assert_trees_all_equal(variables, state_after(2).variables)
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == ["3"]
