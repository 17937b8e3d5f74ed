"""Whole runs with a clock, a selection or asynchronous rounds."""

import sys
from dataclasses import replace

import chex
import jax.numpy as jnp
import numpy as np
import pytest

import fedjax_act as fa
from fedjax_act.cli.main import execute
from fedjax_act.storage import checkpoints
from tests.runs import assert_same_run, read, rounds_logged, started, wait_for, without_times


@pytest.fixture
def tiny(stripes, tmp_path, monkeypatch):
    """The options of a run whose 9 clients have 67 samples each, and 3 take part."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    federation = {"clients": 9, "participation": 1 / 3, "local_epochs": 1, "batch_size": 32}
    return {"preset": "quick", "dataset": stripes, "model": "linear", "rounds": 6} | federation


def run(options, **more):
    return fa.run(quiet=True, **options | more)


def column(saved, name):
    return [line[name] for line in saved.metrics]


def as_flags(options):
    return [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]


def test_a_clock_changes_no_number_and_fedbuff_without_staleness_is_fedavg(tiny):
    options = tiny | {"model": "mlp", "width": 4, "norm": "bn", "unseen_clients": 0.2}
    options |= {"participation": 3 / 7}
    plain, timed = run(options), run(options, timing="lognormal:1")
    buffered = run(options, algorithm="fedbuff", buffer=3, timing="lognormal:0")
    for other in (timed, buffered):
        for name in ("clients", "images", "bytes_up", "bytes_down"):
            assert column(other, name) == column(plain, name)
        chex.assert_trees_all_close(other.variables, plain.variables, rtol=0, atol=1e-5)
    assert "clock" not in plain.metrics[0] | plain.summary

    size = plain.metrics[0]["bytes_up"] / 3
    job = round(67 / 100, 3) + round(8 * size / 20e6, 3) + round(8 * size / 5e6, 3)
    assert column(buffered, "clock") == pytest.approx(job * np.arange(1, 7))
    seconds = 67 * fa.Speeds.lognormal(0, 9, 1).seconds_a_sample
    slowest = [seconds[clients].max() for clients in column(timed, "clients")]
    assert np.diff([0, *column(timed, "clock")]) == pytest.approx(slowest, abs=0.02)
    assert timed.summary["clock"] == timed.metrics[-1]["clock"]


def test_lognormal_speeds_have_the_stated_medians_and_deviation():
    speeds = fa.Speeds.lognormal(3, 100_000, 0.7)
    logarithms = -np.log(np.array(speeds) * [[1], [125_000], [125_000]])
    np.testing.assert_allclose(np.exp(logarithms.mean(1)), [100, 20, 5], rtol=0.01)
    np.testing.assert_allclose(np.cov(logarithms), 0.49 * np.eye(3), atol=0.01)


def test_a_table_decides_who_is_late_and_compression_lets_them_in(tiny, tmp_path):
    # An upload of 120 bytes takes 10 s on the odd clients, and 1 s on the others.
    rows = [f"{client},67,{96e-6 if client % 2 else 960e-6}" for client in range(8, -1, -1)]
    (tmp_path / "t.csv").write_text("\n".join(["client,samples_per_second,upload_mbps", *rows]))
    options = tiny | {"timing": "t.csv", "deadline": 5, "participation": 1, "rounds": 2}
    dropped = run(options)
    assert column(dropped, "clients") == [[0, 2, 4, 6, 8]] * 2
    assert (column(dropped, "clock"), column(dropped, "lost_jobs")) == ([5, 10], [4, 4])
    first = dropped.metrics[0]
    assert first["job_seconds"] == [2] * 5
    assert (first["bytes_up"], first["bytes_down"], first["images"]) == (600, 1080, 5 * 67)
    compressed = run(options, compression="sign")
    assert compressed.summary["lost_jobs"] == 0
    each = compressed.metrics[0]["bytes_up"] / 9
    assert compressed.metrics[0]["clock"] == pytest.approx(1 + each / 12, abs=1e-3)
    partial = run(options, deadline=10.5, late="partial").metrics[0]
    assert (partial["partial_jobs"], partial["images"]) == (4, 5 * 67 + 4 * 32)


@pytest.mark.parametrize(
    ("options", "news"),
    [
        ({}, "6 of the 6 rounds had no reply. Consider a longer --deadline."),
        ({"algorithm": "fedbuff", "buffer": 2}, "6 of the 6 rounds gave up before the buffer"),
    ],
)
def test_a_run_says_that_its_deadline_starved_it(tiny, capsys, options, news):
    assert (
        execute(["run", *as_flags(tiny | options), "--timing=lognormal:0", "--deadline=0.1"]) == 0
    )
    printed = capsys.readouterr().out
    assert news in printed and "--lr" not in printed


def test_frozen_statistics_take_no_time_to_send(tiny):
    options = tiny | {"model": "mlp", "width": 4, "norm": "fixbn", "fixbn_round": 2, "rounds": 4}
    saved = run(options, timing=lambda job: job.bytes_up + job.bytes_down)
    sent = np.add(column(saved, "bytes_up"), column(saved, "bytes_down")) / 3
    assert sent[2] < sent[1]
    assert column(saved, "clock") == sent.cumsum().tolist()


class Remembering(fa.Rule):
    """Keeps a weight of each version on the server, so that a client can tell which one it got."""

    def server_memory(self, variables):
        return jnp.zeros(40).at[0].set(a_weight(variables))

    def reply(self, visit, trained):
        gap = a_weight(visit.server) - visit.server_memory[visit.round]
        knows_later = jnp.abs(visit.server_memory[visit.round + 1])
        logged = {"gap": jnp.abs(gap) + knows_later, "staleness": visit.staleness}
        return replace(super().reply(visit, trained), metrics=logged)

    def combine(self, tally):
        after = a_weight(tally.server) + a_weight(tally.update)
        return tally.update, tally.server_memory.at[tally.round + 1].set(after)


def a_weight(variables):
    return variables["params"]["head"]["kernel"][0, 0]


def test_a_users_rule_gets_the_model_from_which_its_job_started(tiny):
    options = tiny | {"algorithm": Remembering, "timing": "lognormal:1.5", "rounds": 30}
    saved = run(options, concurrency=6, buffer=2)
    assert max(column(saved, "gap")) < 1e-5
    assert column(saved, "staleness") == column(saved, "mean_staleness")
    assert max(column(saved, "staleness")) > 4
    stored = checkpoints.read(checkpoints.newest(saved.folder))
    assert 2 <= len(stored["past_models"]["0"]) <= 6
    # A model of large arrays gets to its clients in another way.
    wide = run(options, concurrency=6, buffer=2, model="mlp", width=600, rounds=12)
    assert max(column(wide, "gap")) < 1e-5 and max(column(wide, "staleness")) > 2
    assert "mean_staleness" not in run(options, rounds=1).metrics[0]


def test_a_users_kind_of_fedbuff_is_asynchronous_unasked(tiny):
    class Mine(fa.FedBuff):
        pass

    ours, theirs = run(tiny, algorithm=Mine), run(tiny, algorithm="fedbuff")
    assert without_times(ours.folder) == without_times(theirs.folder)
    assert max(column(ours, "mean_staleness")) > 0


SCHEDULES = {
    "oort": {"selection": "oort", "timing": "lognormal:1", "deadline": 0.9, "late": "partial"},
    "fedbuff": {"algorithm": "fedbuff", "concurrency": 6, "buffer": 2, "failure_rate": 0.3},
}


@pytest.mark.parametrize("name", SCHEDULES)
def test_feeds_chunks_and_runs_side_by_side_agree(tiny, name):
    options = tiny | SCHEDULES[name] | {"keep_momentum": True, "rounds": 10, "freeze": ["dense1"]}
    options |= {"model": "mlp", "width": 4}
    usual = run(options, seed=1)
    assert usual.summary["lost_jobs"] or max(column(usual, "partial_jobs"))
    assert_same_run(run(options, seed=1, feed="host").folder, usual.folder, 1e-6)
    sweep = {"base": options | {"client_chunk": 2}, "grid": {"seed": [0, 1]}}
    runs = fa.run_sweep(sweep, out="sweep", runs_at_once=2, quiet=True)
    assert_same_run(runs.folders[1], usual.folder, 1e-4)


@pytest.mark.parametrize("name", SCHEDULES)
def test_a_run_that_is_killed_with_jobs_running_resumes_to_the_same_numbers(tiny, tmp_path, name):
    options = tiny | SCHEDULES[name] | {"compression": "sign"}
    flags, folder = [*as_flags(options), "--error-feedback"], tmp_path / "killed"
    endless = "--rounds=100000", "--checkpoint-seconds=0", f"--out={folder}"
    with started("run", *flags, *endless) as process:
        wait_for(lambda: rounds_logged(folder) > 12, process)
    assert not (folder / "summary.json").exists()
    if name == "fedbuff":
        assert len(checkpoints.read(checkpoints.newest(folder))["past_models"]["0"]) > 1
    rounds = f"--rounds={rounds_logged(folder) + 15}"
    assert execute(["run", "--resume", f"--out={folder}", rounds]) == 0
    assert execute(["run", *flags, rounds, "--out=once"]) == 0
    assert_same_run(folder, tmp_path / "once")


@pytest.mark.parametrize("norm", ["bn", "pn"])
def test_statistics_survive_very_stale_replies(tiny, norm):
    options = tiny | {"model": "mlp", "norm": norm, "clients": 30, "rounds": 150, "eval_every": 150}
    saved = run(options, algorithm="fedbuff", concurrency=30, buffer=1, lr=0.005, batch_size=4)
    assert saved.summary["final_accuracy"] > 0.9


OWN = """
import jax.numpy as jnp
import fedjax_act as fa

def seconds(job):
    return {seconds} + job.client

class InTurn(fa.Selection):
    def init(self, population):
        return jnp.zeros_like(population.sizes)

    def draw(self, state, request):
        return request.top(-state)

    def update(self, state, feedback):
        return feedback.write(state, feedback.round)

class Floating(InTurn):
    def update(self, state, feedback):
        return state + feedback.losses[0]

class Stubborn(fa.Selection):
    def draw(self, state, request):
        return jnp.arange(request.count) + 7

def broken(job):
    return job.size
"""


def test_a_users_timing_and_selection_run_resume_and_are_watched_for_edits(tiny, tmp_path, capsys):
    (tmp_path / "own_clock.py").write_text(OWN.format(seconds=1))
    own = "--timing=own_clock:seconds", "--selection=own_clock:InTurn", "--out=run"
    assert execute(["run", *as_flags(tiny), *own, "--rounds=2"]) == 0
    assert execute(["run", "--resume", "--out=run", "--rounds=4"]) == 0
    saved = fa.load_run("run")
    assert column(saved, "clients") == [[0, 1, 2], [3, 4, 5], [6, 7, 8], [0, 1, 2]]
    assert column(saved, "clock") == [3, 9, 18, 21]

    for flag, cause in {
        "--timing=own_clock:broken": "no attribute 'size' (line 27 of",
        "--selection=own_clock:Floating": "starts as int32[9], and becomes float32[9]",
        "--selection=own_clock:Stubborn": "one that is not eligible",
    }.items():
        assert execute(["run", *as_flags(tiny), flag]) == 2
        assert cause in " ".join(capsys.readouterr().err.split())

    (tmp_path / "own_clock.py").write_text(OWN.format(seconds=20))
    del sys.modules["own_clock"]
    assert execute(["run", "--resume", "--out=run", "--rounds=5"]) == 2
    assert "has changed since" in " ".join(capsys.readouterr().err.split())
    del sys.modules["own_clock"]


def test_an_edited_table_stops_a_resume_and_is_kept_apart_in_a_report(tiny, tmp_path):
    table = tmp_path / "t.csv"
    table.write_text("samples_per_second,upload_mbps\n" + "10,1\n" * 9)
    run(tiny, timing=table, rounds=1, out="runs/a")
    table.write_text("Samples per second;Upload Mbps\r\n" + "10,0;1\r\n" * 9)
    assert fa.run(resume=True, out="runs/a", rounds=2, quiet=True).round == 2
    table.write_text("samples_per_second,upload_mbps\n" + "20,1\n" * 9)
    with pytest.raises(fa.InputError, match=r"content of .*t\.csv has changed"):
        fa.run(resume=True, out="runs/a", rounds=3, quiet=True)
    run(tiny, timing=table, rounds=2, out="runs/b")
    with pytest.warns(UserWarning, match="2 versions of its content"):
        fa.write_report("runs", most_pictures=0)


def test_a_table_names_natural_clients_and_their_windows(tiny, tmp_path):
    random = np.random.default_rng(0)
    data = {"x": random.normal(size=(60, 2)), "y": np.arange(60) % 2}
    data["client"] = np.array(["north", "sóuth", "west"]).repeat(20)
    (tmp_path / "t.csv").write_text(
        "client,samples_per_second,available_from,available_until,period,remarks\n"
        "west,1000,50,51,100,\nnorth,1000,10,11,100,old\nwest,1000,70,71,100,\n"
        "so\u0301uth,1000,90,91,100,\n",
        "utf-8",
    )
    options = tiny | {"dataset": data, "timing": "t.csv", "rounds": 5, "participation": 1}
    saved = run(options, deadline=1, failure_rate=1)  # Each round then lasts as long as a window.
    assert column(saved, "clock") == [11, 51, 71, 91, 111]
    assert run(options, rounds=1).metrics[0]["clients"] == [0]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("samples_per_second\n1\n", "it has 1 rows, and the run has 9 clients"),
        ("client,samples_per_second\n" + "".join(f"{n + 1},1\n" for n in range(9)), "client '0'"),
        ("client,samples_per_second\n" + "".join(f"{n},1\n" for n in range(10)), "row for '9'"),
        ("client,samples_per_second\n0,1\n0,2\n", "row 3 repeats a client"),
        (
            "client,samples_per_second\n0,0\n",
            "row 2 needs a number above 0 as its samples_per_second",
        ),
        ("samples_per_second,upload_mbps\n1,\n", "row 2 needs a number above 0 as its upload_mbps"),
        ("samples_per_second,upload_mbps\n1,5 Mbps\n", "Give a plain number, without a unit"),
        ("samples_per_second,uplod_mbps\n1,1\n", "Did you mean upload_mbps"),
        ("client,upload_mbps\n0,1\n", "needs the column samples_per_second"),
        ("samples_per_second,available_from\n1,5\n", "row 2 needs both available_from and"),
        ("samples_per_second,available_from,available_until\n" + "1,5,9e4\n" * 9, "longer period"),
        ("samples_per_second,upload_mbps\n" + "1e-9,1\n" * 9, "to 700,000 seconds"),
    ],
)
def test_a_table_that_cannot_be_meant_is_refused(tiny, tmp_path, text, cause):
    (tmp_path / "t.csv").write_text(text)
    with pytest.raises(fa.InputError, match=cause):
        run(tiny, timing="t.csv")


PRIVATE = {"dp_noise": 1, "classes": ["top", "middle", "bottom"], "timing": "lognormal:1"}


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"timing": "lognormal"}, "must be as in"),
        ({"timing": "fast"}, "a table such as speeds.csv"),
        ({"timing": "none such.csv"}, "No such file"),
        ({"deadline": 5}, "needs the clients' speeds"),
        ({"algorithm": "fedbuff", "concurrency": 10}, "only 9 clients can train"),
        ({"algorithm": "fedbuff", "selection": "oort"}, "one client at a time"),
        ({"algorithm": "fedasync", "attack": "alie"}, "all honest uploads of a round at once"),
        ({"algorithm": "fedasync", "robust": "median"}, "3 replies or more"),
        ({"selection": "power-of-choice", "candidates": 2}, "has 2 candidates, and 3 clients"),
        (PRIVATE | {"public_data": True, "deadline": 5}, "with a deadline it would not"),
        (PRIVATE | {"public_data": True, "selection": "by-size"}, "with a selection it"),
        (PRIVATE | {"public_data": True, "algorithm": "fedbuff"}, "with asynchronous rounds"),
        (PRIVATE, "the clock and the checkpoints would tell"),
    ],
)
def test_a_schedule_that_cannot_work_is_refused_before_anything_is_written(
    tiny, tmp_path, options, cause
):
    with pytest.raises(fa.InputError, match=cause):
        run(tiny | options, out="run")
    assert not (tmp_path / "run").exists()


def test_a_clock_leaves_a_simulated_private_run_as_it_is(tiny):
    options = tiny | PRIVATE | {"dp_seed": 5}
    timed, plain = run(options), run(options, timing="none")
    assert column(timed, "clients") == column(plain, "clients")
    chex.assert_trees_all_close(timed.variables, plain.variables, rtol=0, atol=1e-6)
    assert timed.summary["clock"] > 0


def test_only_a_run_with_a_schedule_keeps_the_name_clock_to_itself(tiny):
    logging = [lambda progress: {"clock": -1}]
    saved = run(tiny, callbacks=logging, rounds=1, out="runs/a")
    assert read(saved.folder, "metrics.jsonl")[0]["clock"] == -1
    assert "simulated" not in (fa.write_report("runs", target=1) / "report.md").read_text().lower()
    with pytest.raises(fa.InputError, match="logs 'clock' itself"):
        run(tiny, callbacks=logging, timing="lognormal:1")


def test_a_sweep_gives_its_buffer_only_to_asynchronous_methods(tiny):
    base = tiny | {"timing": "lognormal:1", "buffer": 2, "concurrency": 5, "rounds": 2}
    grid = {"algorithm": ["fedavg", "fedbuff", "fedasync"]}
    runs = fa.run_sweep({"base": base, "grid": grid}, out="sweep", quiet=True)
    assert [len(each.metrics[0]["clients"]) for each in runs] == [3, 2, 1]
