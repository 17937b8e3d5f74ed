"""What a private run on a user's own data publishes, and what it keeps to itself."""

import base64
import csv
import shutil
from dataclasses import replace

import hypothesis
import hypothesis.strategies as st
import jax
import numpy as np
import pytest
import safetensors

import fedjax_act as fa
from fedjax_act.cli.main import execute
from fedjax_act.config.objects import name_objects
from fedjax_act.config.parts.data import load_data
from fedjax_act.config.presets import preset_config
from fedjax_act.config.user_code import UserCode
from fedjax_act.storage import checkpoints
from fedjax_act.storage.secret import read_secret
from fedjax_act.training.experiment import build_experiment
from tests.runs import assert_same_run, contents, read

CLIENTS, ROWS, CLIP = 12, 8, 0.05
OWNERS = np.arange(CLIENTS).repeat(ROWS)
SHAPES = {"features": (3,), "pixels": (3, 3)}
PRIVATE = {"preset": "quick", "model": "mlp", "width": 4, "participation": 0.5, "rounds": 2}
PRIVATE |= {"dp_noise": 1, "dp_clip": CLIP, "classes": 3, "input_range": (0, 1)}


def federation(kind="features"):
    """No client has the third class."""
    x = np.random.default_rng(0).random((len(OWNERS), *SHAPES[kind]))
    return {"x": x, "y": (x.reshape(len(x), -1)[:, 0] > 0.5).astype(int), "client_id": OWNERS}


@st.composite
def neighbours(draw, kind):
    """The federation with other values and labels for one client, and that client."""
    data, client = federation(kind), draw(st.integers(0, CLIENTS - 1))
    random, own = np.random.default_rng(draw(st.integers(0, 99))), client == OWNERS
    data["x"][own] = draw(st.sampled_from([1, 10_000, -3])) * random.random(data["x"][own].shape)
    data["y"][own] = random.integers(draw(st.integers(0, 2)), 3, ROWS)
    return data, client


def exported(data, folder):
    """All that an export holds, but for the values of the weights."""
    fa.run(**PRIVATE, dataset=data, out=folder, quiet=True)
    assert execute(["export", str(folder)]) == 0
    with safetensors.safe_open(folder / "export/model.safetensors", "np") as file:
        shapes = {name: file.get_tensor(name).shape for name in file.keys()}  # noqa: SIM118
        metadata = file.metadata()
    function = jax.export.deserialize((folder / "export/model.jaxexport").read_bytes())
    signature = str(function.in_avals), str(function.out_avals)
    return read(folder / "export", "model.json"), metadata, shapes, signature


@pytest.mark.parametrize("kind", SHAPES)
def test_all_that_is_exported_beside_the_weights_ignores_any_one_client(kind, tmp_path_factory):
    expected = exported(federation(kind), tmp_path_factory.mktemp("run"))
    assert expected[0]["class_names"] == ["0", "1", "2"]
    assert expected[0]["input"]["mean"] == [0.5]

    @hypothesis.settings(max_examples=4)
    @hypothesis.given(neighbours(kind))
    def check(neighbour):
        assert exported(neighbour[0], tmp_path_factory.mktemp("run")) == expected

    check()


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("features", {"norm": "bn", "validation": 0.2}),
        ("pixels", {"norm": "pn", "compression": "quantize:2", "error_feedback": True}),
    ],
)
def test_one_client_moves_a_rounds_sum_by_the_clip_or_twice_that_if_replaced(kind, options):
    def experiment_on(data):
        code = UserCode()
        named = name_objects(PRIVATE | options | {"dataset": data, "partition": "natural"}, code)
        config = preset_config(named.pop("preset"), **named, dp_seed=0, lr=5)
        return build_experiment(config, load_data(config, code), code=code)

    @jax.jit
    def one_round(inputs, train):
        """The sum, and noise that the fixed keys make the same in every call."""
        state = usual.initial_state(jax.random.key(0), inputs, train)
        cohort = inputs.clients.cohort(np.arange(CLIENTS))
        after, _ = usual.round_of(inputs.hyperparameters, state, train, cohort)
        return jax.flatten_util.ravel_pytree(after.variables)[0] * usual.config.cohort_size

    def total(experiment, without=None):
        clients = experiment.inputs.clients
        sizes = np.where(np.arange(CLIENTS) == without, 0, clients.sizes)
        inputs = experiment.inputs._replace(clients=replace(clients, sizes=sizes))
        return one_round(inputs, experiment.dataset.train)

    usual = experiment_on(federation(kind))

    @hypothesis.settings(max_examples=15)
    @hypothesis.given(neighbours(kind))
    def check(neighbour):
        other, client = experiment_on(neighbour[0]), neighbour[1]
        absent = total(usual, without=client)
        np.testing.assert_array_equal(total(other, without=client), absent)
        assert 0.9 * CLIP < np.linalg.norm(total(usual) - absent) <= 1.001 * CLIP
        assert np.linalg.norm(total(other) - absent) <= 1.001 * CLIP
        assert 0 < np.linalg.norm(total(other) - total(usual)) <= 2.002 * CLIP

    check()


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("data") / "clinics.npz"
    np.savez(path, **federation())
    return PRIVATE | {"dataset": path}


def test_the_secret_is_in_one_file_and_no_cohort_is_logged(saved, tmp_path, capsys):
    run = fa.run(**saved, keep_momentum=True, tensorboard=True, out=tmp_path / "a")
    told = capsys.readouterr().out
    assert "for the weights and the export alone" in told and "simulated" not in told
    assert run.config["partition"] == "natural"
    assert not run.summary["epsilon_simulated"]
    assert not any("clients" in line or line["epsilon_simulated"] for line in run.metrics)
    assert (run.folder / "secret").stat().st_mode & 0o777 == 0o600

    secret = read_secret(run.folder)
    stored = jax.tree.leaves(checkpoints.read(checkpoints.newest(run.folder)))
    others = [bytes for path, bytes in contents(run.folder).items() if path.name != "secret"]
    everything = b"".join([*others, told.encode(), *(np.asarray(a).tobytes() for a in stored)])
    raw = secret.tobytes()
    for form in (raw[:8], raw[:8].hex().encode(), base64.b64encode(raw)[:10], b"%d" % secret.max()):
        assert form not in everything

    again = fa.run(config=run.folder, out=tmp_path / "b", quiet=True)
    assert not np.array_equal(read_secret(again.folder), secret)
    assert again.metrics[-1]["test_loss"] != run.metrics[-1]["test_loss"]


def test_a_resumed_run_goes_on_with_its_secret_on_either_feed(saved, tmp_path, capsys):
    class Copy(fa.Callback):
        def on_round(self, progress):
            if progress.round == 2:
                shutil.copytree(progress.folder, tmp_path / "device")

    options = saved | {"rounds": 4, "keep_momentum": True, "checkpoint_seconds": 0, "quiet": True}
    whole = fa.run(**options, callbacks=[Copy()], out=tmp_path / "whole")
    for name in ("host", "lost"):
        shutil.copytree(tmp_path / "device", tmp_path / name)
    for feed in ("device", "host"):
        resumed = fa.run(resume=True, feed=feed, out=tmp_path / feed, quiet=True)
        assert_same_run(resumed.folder, whole.folder, 1e-5)

    (tmp_path / "lost/secret").unlink()
    before = contents(tmp_path / "lost")
    assert execute(["run", "--resume", f"--out={tmp_path / 'lost'}"]) == 2
    assert "noise and cohorts follow it" in capsys.readouterr().err
    assert contents(tmp_path / "lost") == before


def test_the_clients_batches_follow_the_secret(saved, tmp_path):
    """Else a client whose name renumbers the others would change their uploads in a known way."""
    options = saved | {"participation": 1, "rounds": 1, "batch_size": 2, "quiet": True}
    first, second = (fa.run(**options, out=tmp_path / name).metrics[0] for name in "ab")
    assert first["images"] == second["images"] and first["train_loss"] != second["train_loss"]


def test_each_run_of_a_sweep_has_a_secret_of_its_own(saved, tmp_path):
    sweep = {"base": saved, "grid": {"lr": [0.1, 0.2]}}
    runs = fa.run_sweep(sweep, runs_at_once=2, out=tmp_path, quiet=True)
    assert len({read_secret(folder).tobytes() for folder in runs.folders}) == 2


@pytest.mark.parametrize(
    "options", [{"dp_seed": 7}, {"public_data": True}, {"dataset": "digits", "classes": ()}]
)
def test_a_run_that_repeats_calls_its_epsilon_simulated_everywhere(
    options, saved, tmp_path, capsys
):
    first, second = (fa.run(**saved | options, out=tmp_path / name) for name in "ab")
    assert_same_run(first.folder, second.folder)
    lines = [line for line in capsys.readouterr().out.splitlines() if "epsilon " in line]
    assert len(lines) == 8 and all("simulated" in line for line in lines)
    assert all(line["epsilon_simulated"] for line in read(first.folder, "metrics.jsonl"))
    assert "simulated" in read(first.folder, "summary.json")["epsilon_for"]
    assert not (first.folder / "secret").exists()
    table = (fa.write_report(first.folder, most_pictures=0) / "report.csv").read_text("utf-8-sig")
    assert [row["epsilon_simulated"] for row in csv.DictReader(table.splitlines())] == ["1"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"classes": ()}, "classes"),
        ({"classes": (), "lenient": True}, "classes"),
        ({"input_range": ()}, "may not measure its features"),
        ({"partition": "dirichlet"}, "names its clients, and `partition` would mix"),
        ({"algorithm": "centralized"}, "epsilon would cover none of them"),
        ({"dataset": fa.load_dataset(federation(), notify=len)}, "public_data"),
    ],
)
def test_what_would_void_the_guarantee_is_refused(options, message, saved, tmp_path):
    with pytest.raises(fa.InputError, match=message):
        fa.run(**saved | options, out=tmp_path / "run", quiet=True)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(("population", "delta"), [(100, 1e-5), (10**5, 1e-6), (10**6, 1e-7)])
def test_the_default_delta_follows_the_population(population, delta, saved):
    options = {"dp_noise_cohort": 50, "dp_population": population, "dry_run": True, "quiet": True}
    assert fa.run(**saved, **options).config["dp_delta"] == delta
