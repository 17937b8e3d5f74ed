"""Training groups of jobs on this machine, in processes of their own, which may crash."""

import gc
import importlib.util
import math
import multiprocessing.connection
import os
import sys
from collections import deque
from collections.abc import Iterator
from contextlib import AbstractContextManager, suppress
from multiprocessing.connection import Connection, Pipe
from typing import Any, NamedTuple

import cloudpickle
import jax
import loky
import numpy as np

from fedjax_act.data.memory import host_memory
from fedjax_act.errors import InputError
from fedjax_act.storage.checkpoints import quiet_failures
from fedjax_act.sweep.jobs import RETRIES, Failures, Job, JobGroup, Shared, train_group
from fedjax_act.sweep.plan import PlannedRun
from fedjax_act.training import trace_cache
from fedjax_act.training.device import device_memory
from fedjax_act.training.processes import Send, Worker, WorkerDied
from fedjax_act.training.signals import signals_raised
from fedjax_act.trees import count_bytes

# Without these, a TPU that is part of a pod waits for the other hosts.
_THIS_HOST_ALONE = {"TPU_PROCESS_BOUNDS": "1,1,1", "TPU_HOST_BOUNDS": "1,1,1"}
_ONE_CHIP = {"TPU_CHIPS_PER_PROCESS_BOUNDS": "1,1,1", "TPU_CHIPS_PER_HOST_BOUNDS": "1,1,1"}
_MEMORY_SHARE = "XLA_PYTHON_CLIENT_MEM_FRACTION"  # JAX's default is 0.75.
_TINY_ROUND = 10**9  # operations
_TINY_RUNS_A_WORKER = 10  # Fewer would take less time than its start.
_TINY_WORKERS_BYTES = 2 * 10**9  # of the machine's memory for each, about four times what it takes


class Hardware(NamedTuple):
    platform: str
    chips: int  # Some TPUs show two devices for each.
    memory: int | None  # of one device


class WorkerSlot(NamedTuple):
    """A worker's share of the machine."""

    environment: dict[str, str]
    cores: list[int] | None = None
    accelerated: bool = False


def find_hardware() -> Hardware:
    """Asks in another process: a backend in this one would keep the accelerators from workers."""
    if not any(importlib.util.find_spec(plugin) for plugin in ("jax_plugins", "libtpu")):
        return Hardware("cpu", 1, host_memory())
    worker = Worker(_send_hardware)
    try:
        return worker.receive()
    except WorkerDied as error:
        raise OSError(f"Looking for accelerators failed: the {error}.") from None
    finally:
        worker.join()


def usual_workers(hardware: Hardware, runs: list[PlannedRun]) -> int | None:
    """Returns several on a CPU for many tiny runs, whose time goes to Python and so to one core."""
    if hardware.platform != "cpu" or not all(map(is_tiny, runs)):
        return None
    fitting = (hardware.memory or 0) // _TINY_WORKERS_BYTES
    return max(1, min(loky.cpu_count(), fitting, len(runs) // _TINY_RUNS_A_WORKER))


def is_tiny(run: PlannedRun) -> bool:
    rounds = run.pause_at or run.experiment.config.rounds
    held = count_bytes(run.experiment.dataset.splits) + run.cost.least_bytes + run.cost.host_bytes
    return run.cost.operations < _TINY_ROUND * rounds and held < _TINY_WORKERS_BYTES / 20


def make_slots(hardware: Hardware, workers: int | None) -> list[WorkerSlot]:
    """Shares out the machine. By default each accelerator has a worker, or the whole CPU one."""
    if hardware.platform == "cpu":
        workers = workers or 1
        if workers == 1 or not hasattr(os, "sched_getaffinity"):
            return [WorkerSlot({})] * workers
        cores = sorted(os.sched_getaffinity(0))
        shares = np.array_split(cores, min(workers, len(cores)))
        return [WorkerSlot({}, shares[n % len(shares)].tolist()) for n in range(workers)]
    workers = workers or hardware.chips
    if hardware.platform != "tpu":
        gpus = _visible("CUDA_VISIBLE_DEVICES", hardware.chips)
        memory = memory_part(math.ceil(workers / len(gpus)))
        return [WorkerSlot(gpus[n % len(gpus)] | memory, accelerated=True) for n in range(workers)]
    if workers > hardware.chips:
        raise InputError(
            f"--workers is {workers}, but each needs a TPU chip, and there are {hardware.chips}."
        )
    chips = _visible("TPU_VISIBLE_CHIPS", workers)
    return [WorkerSlot(chip | _THIS_HOST_ALONE | _ONE_CHIP, accelerated=True) for chip in chips]


def memory_part(sharing: int) -> dict[str, str]:
    """Returns the environment for each of the processes on one GPU. Alone, JAX takes most of it."""
    whole = float(os.environ.get(_MEMORY_SHARE, 0.75))
    return {_MEMORY_SHARE: f"{whole / sharing:.4f}"} if sharing > 1 else {}


class Workers(AbstractContextManager):
    """A process for each slot, which trains one group after another.

    A process lasts for the whole sweep, since starting one takes longer than a small run does.
    It is replaced after a failure, which may have left its device unusable.
    """

    def __init__(self, slots: list[WorkerSlot], shared: Shared) -> None:
        self._slots, self._shared = slots, shared
        self._started: dict[int, tuple[Worker, Connection]] = {}  # by the number of the slot

    def train(self, groups: list[JobGroup]) -> Failures:
        """Gives each group to the next free slot, and tries it again if its worker dies."""
        waiting = deque((group, RETRIES) for group in groups)
        free = list(range(len(self._slots)))
        running: dict[Any, tuple[int, JobGroup, int]] = {}  # by the worker's connection
        failures: Failures = {}
        try:
            while waiting or running:
                while waiting and free:
                    group, retries = waiting.popleft()
                    number = free.pop()
                    running[self._hand_over(number, group)] = number, group, retries
                for connection in multiprocessing.connection.wait(list(running)):
                    number, group, retries = running.pop(connection)
                    free.append(number)
                    try:
                        failed = self._started[number][0].receive()
                    except WorkerDied as error:
                        self._dismiss(number)
                        if retries:
                            waiting.append((group, retries - 1))
                        else:
                            failures |= group.failed(f"Its {error}.")
                    else:
                        if failed:
                            self._dismiss(number)
                        failures |= failed
        except BaseException:
            for worker, _ in self._started.values():
                worker.terminate()  # It saves its runs first.
            self.__exit__()
            raise
        return failures

    def __exit__(self, *exception: object) -> None:
        for _, outbox in self._started.values():
            outbox.close()  # All of them then end at once.
        for number in list(self._started):
            self._dismiss(number)

    def _hand_over(self, number: int, group: JobGroup) -> Any:
        """Sends a group to a slot's worker, and returns the connection on which that answers."""
        if number not in self._started:
            slot, (inbox, outbox) = self._slots[number], Pipe(duplex=False)
            arguments = inbox, cloudpickle.dumps(self._shared), slot, trace_cache.is_allowed()
            with inbox:
                worker = Worker(_work, *arguments, environment=slot.environment)
            self._started[number] = worker, outbox
        worker, outbox = self._started[number]
        with suppress(BrokenPipeError):  # Its death shows as soon as its answer is waited for.
            outbox.send(group.jobs)
        return worker.connection

    def _dismiss(self, number: int) -> None:
        worker, outbox = self._started.pop(number)
        outbox.close()
        worker.join()


def check_sendable(name: str, value: Any) -> None:
    try:
        cloudpickle.dumps(value)
    except Exception as error:  # Each kind of object fails in its own way.
        raise InputError(
            f"{name} cannot be sent to a worker ({error}). Leave workers and ray out, to train "
            'in this process. Or put a model or a rule in a module, and pass "module:attribute".'
        ) from error


def _visible(variable: str, count: int) -> list[dict[str, str]]:
    """Returns, for each of the first `count` chips, the environment that shows it alone."""
    # A scheduler such as Slurm may have given this job only some of the machine's.
    allowed = os.environ.get(variable)
    names = allowed.split(",")[:count] if allowed else range(count)
    return [{variable: str(name)} for name in names]


def _own_hardware() -> Hardware:
    os.environ.update(_THIS_HOST_ALONE | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"})
    platform = jax.default_backend()
    devices = jax.local_devices()
    chips = {tuple(device.coords) for device in devices} if platform == "tpu" else devices
    return Hardware(platform, len(chips), device_memory())


def _send_hardware(send: Send) -> None:
    send(_own_hardware())


def _work(
    send: Send, inbox: Connection, pickled_shared: bytes, slot: WorkerSlot, keeps_traces: bool
) -> None:
    gc.freeze()  # Each collection would walk through all that the libraries have defined.
    if slot.cores is not None:
        os.sched_setaffinity(0, slot.cores)
    if keeps_traces:
        trace_cache.allow_in_worker()
    with signals_raised(), quiet_failures():
        try:
            # It is unpickled only now, because a user's arrays in it start JAX's backend.
            shared = cloudpickle.loads(pickled_shared)
            for jobs in _received(inbox):
                send(train_group(JobGroup(jobs, shared), slot.accelerated))
        except KeyboardInterrupt:
            sys.stdout.flush()
            os._exit(1)  # A normal exit would wait for the round in flight.


def _received(inbox: Connection) -> Iterator[list[Job]]:
    """Yields each message, until the sender closes its end."""
    with suppress(EOFError):
        while True:
            yield inbox.recv()
