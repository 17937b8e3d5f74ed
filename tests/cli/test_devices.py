import os
import shutil
import socket
from contextlib import contextmanager

import pytest

import fedjax_act as fa
from fedjax_act.cli.main import execute
from tests.runs import assert_same_run, finish, read, rounds_logged, started, wait_for

ROUNDING = 2e-5
# Beyond the 30 seconds that the CPU's collectives wait for a host.
LOAD_SECONDS = int(os.environ.get("FEDJAX_ACT_TEST_LOAD_SECONDS", "35"))
AROUND_LOADING = """
import pathlib, time
from fedjax_act.config.parts import data
load, loaded = data.read_dataset, pathlib.Path({mark!r})
def replacement(*arguments, **keywords):
    {action}
    return load(*arguments, **keywords)
data.read_dataset = replacement
"""


def test_3_and_4_devices_are_one_device_and_resume_on_it(small, finished, tmp_path):
    three, four = tmp_path / "3", tmp_path / "4"
    with (
        started("run", *small, "--client-chunk=2", "--out", three, JAX_NUM_CPU_DEVICES="3") as one,
        started("run", *small, "--rounds=4", "--out", four, JAX_NUM_CPU_DEVICES="4") as other,
    ):
        finish(one)
        finish(other)
    assert [read(folder, "summary.json")["devices_used"] for folder in (three, four)] == [3, 4]
    assert execute(["run", "--resume", "--rounds=6", f"--out={four}"]) == 0
    assert_same_run(three, finished, ROUNDING)
    assert_same_run(four, finished, ROUNDING)


ASYNCHRONOUS = "--algorithm=fedbuff", "--concurrency=8", "--buffer=3", "--failure-rate=0.2"


def test_an_asynchronous_run_moves_between_one_device_three_and_two_processes(small, tmp_path):
    flags, outs = [*small, *ASYNCHRONOUS], (tmp_path / "0", tmp_path / "1")
    with started("run", *flags, "--rounds=4", "--out", outs[0], JAX_NUM_CPU_DEVICES="3") as three:
        assert execute(["run", *flags, "--rounds=8", f"--out={tmp_path / 'one'}"]) == 0
        finish(three)
    with two_processes(["--resume", "--rounds=8"], outs) as both:
        for process in both:
            finish(process)
    assert_same_run(outs[0], tmp_path / "one", 1e-3)


@contextmanager
def two_processes(flags, outs, before=("", "")):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{free.getsockname()[1]}"
    flags = ["run", *flags, f"--coordinator={address}", "--processes=2"]
    loopback = {"JAX_COORDINATOR_BIND_ADDRESS": address, "no_proxy": "127.0.0.1"}
    with (
        started(*flags, "--process-id=0", "--out", outs[0], before=before[0], **loopback) as leader,
        started(*flags, "--process-id=1", "--out", outs[1], before=before[1], **loopback) as other,
    ):
        yield leader, other


def test_two_processes_outlast_a_slow_load_and_sigterm_and_one_command_does_it_all(small, tmp_path):
    outs, mark = (tmp_path / "0", tmp_path / "1"), str(tmp_path / "loaded")
    # Unlike the run above, this one makes optimiser states and noise on each device.
    options = [*small, "--no-keep-momentum", "--norm=npn", "--algorithm=fedprox", "--rounds=40"]
    slow = f"time.sleep({LOAD_SECONDS}); assert loaded.exists(), 'The other has not begun.'"
    before = [AROUND_LOADING.format(mark=mark, action=each) for each in (slow, "loaded.touch()")]
    # The signal finds the leader within round 3, and its save is slow.
    before[0] += """
from fedjax_act.storage import checkpoints
from fedjax_act.training import active_run as run
save, record = checkpoints.save, run.Run.record
checkpoints.save = lambda *arguments: time.sleep(2) or save(*arguments)
run.Run.record = lambda self, round: time.sleep(99 * (self.rounds_done == 2)) or record(self, round)
"""
    with two_processes([*options, "--start-or-resume"], outs, before) as both:
        wait_for(lambda: rounds_logged(outs[0]) == 2, both[0])
        for process in both[::-1]:
            process.terminate()
        for process in both:
            finish(process, 143)
    cut = fa.load_run(outs[0])
    assert (cut.summary["status"], cut.round) == ("interrupted", 2)

    alone = shutil.copytree(outs[0], tmp_path / "alone")
    with two_processes([*options, "--start-or-resume"], outs) as both:
        assert execute(["run", *options, f"--out={tmp_path / 'never stopped'}"]) == 0
        for process in both:
            finish(process)
    assert read(outs[0], "summary.json")["devices_used"] == 2
    assert not outs[1].exists()
    assert_same_run(outs[0], tmp_path / "never stopped", 1e-3)
    assert execute(["run", "--resume", f"--out={alone}"]) == 0
    assert_same_run(alone, outs[0], 1e-3)


@pytest.mark.parametrize("end", ["terminate", "kill"])
def test_when_a_follower_is_stopped_all_stop_and_the_run_resumes(small, tmp_path, end):
    outs, endless = (tmp_path / "0", tmp_path / "1"), ["--rounds=1000000", "--checkpoint-seconds=0"]
    impatient = """
import functools, jax
usual = jax.distributed.initialize
jax.distributed.initialize = functools.partial(usual, heartbeat_timeout_seconds=10)
"""
    with two_processes([*small, *endless], outs, [impatient] * 2) as (leader, follower):
        wait_for(lambda: rounds_logged(outs[0]) > 2, leader)
        getattr(follower, end)()
        if end == "terminate":
            finish(follower, 143)
            finish(leader, 143)
        assert leader.wait(150) != 0
    rounds = rounds_logged(outs[0]) + 1
    assert execute(["run", "--resume", f"--rounds={rounds}", f"--out={outs[0]}"]) == 0
    assert [line["round"] for line in fa.load_run(outs[0]).metrics] == [*range(1, rounds + 1)]


def test_a_follower_without_the_data_stops_both_and_the_coordinator_leads(small, tmp_path):
    # As on a TPU pod, the coordinator's host is not JAX's process 0.
    swapped = "import jax; jax.process_index = lambda: {}\n"
    lost = AROUND_LOADING.format(mark="", action="arguments = ['absent.npz', print]")
    before = swapped.format(1), swapped.format(0) + lost
    with two_processes(small, (tmp_path / "0", tmp_path / "1"), before) as (leader, follower):
        assert "Error: Process 1: " in finish(leader, 2)
        finish(follower, 2)
    assert list(tmp_path.iterdir()) == []
