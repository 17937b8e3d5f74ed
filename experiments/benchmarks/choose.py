"""Finds PyTorch's best settings for each workload on this CPU, and keeps them for speed.py.

    python experiments/benchmarks/choose.py --out DIR

It needs no data. Trials on one core choose the memory format, the pieces of a batch, the form of
SGD, `torch.compile` and the batches for testing. Trials on all cores then choose between a process
on each core and one process with a thread on each. Each trial is saved, so a rerun goes on.
"""

import argparse
import itertools
import sys
import tempfile
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property
from importlib.metadata import version
from pathlib import Path

import images
import joblib
import psutil
from saved import Saved
from sides import obstacle, start_pytorch_trials
from worker import SideError, Worker
from workload import WORKLOADS, TorchSettings, describe_machine

_TEST_BATCH_SIZES = 10, 50, 250
_CLOSE = 0.7  # A candidate above this share of the best speed is tried again.
_TAKES = 3  # trials of such a candidate
_BUSY_PERCENT = 20
_PATIENCE_SECONDS = 30
_ONE_CORE = TorchSettings(threads=1)


class Trials(ExitStack):
    """The trials of one workload. Their process starts only if one of them is not saved yet."""

    def __init__(self, name: str, out: Path) -> None:
        super().__init__()
        self.name, self.workload, self.out = name, replace(WORKLOADS[name], epochs=1), out
        self.saved = Saved(out / "trials.json", machine=describe_machine(), torch=version("torch"))

    def best(self, kind: str, candidates: Iterable[TorchSettings]) -> TorchSettings:
        """Tries close candidates again in turn, since a shared machine's speed drifts."""
        speeds = {settings: self.speed(kind, settings, 0) for settings in candidates}
        close = [each for each, speed in speeds.items() if speed > _CLOSE * max(speeds.values())]
        if kind == "training" and len(close) > 1:
            for take, settings in itertools.product(range(1, _TAKES), close):
                speeds[settings] = max(speeds[settings], self.speed(kind, settings, take))
        return max(speeds, key=speeds.get)

    def speed(self, kind: str, settings: TorchSettings, take: int) -> float:
        label = f"{self.name}, {kind}: {settings.describe()}"
        if take:
            label += f", take {take + 1}"

        def measure() -> float:
            if (settings.processes, settings.threads) != (1, 1):
                _wait_until_idle()
            try:
                speed = self._worker(f"try_{kind}", settings)
            except SideError as error:  # A lost trial would make PyTorch look slower than it is.
                sys.exit(f"{error}\nThis trial failed: {label}. --eager leaves out torch.compile.")
            print(f"  {label}: {speed:,.0f} images a second", flush=True)
            return round(speed, 1)

        return self.saved.get(label, measure)

    @cached_property
    def _worker(self) -> Worker:
        path = f"{self.enter_context(tempfile.TemporaryDirectory())}/federation.joblib"
        train = images.made_up(images.TRAIN_IMAGES // self.workload.clients, 1)
        images.write_federation(path, train, images.made_up(max(_TEST_BATCH_SIZES), 2), clients=1)
        return self.enter_context(start_pytorch_trials(self.workload, path, self.out))


def on_one_core(trials: Trials, eager: bool) -> TorchSettings:
    layouts = [replace(_ONE_CORE, channels_last=each) for each in (False, True)]
    best = trials.best("training", layouts)
    pieces = None, *trials.workload.pieces[1:]
    best = trials.best("training", [replace(best, piece=piece) for piece in pieces])
    best = trials.best("training", [best, replace(best, fused_sgd=False)])
    if not eager:
        compiled = [replace(best, compiled=True, piece=piece) for piece in pieces]
        best = trials.best("training", [best, *compiled])
    best = trials.best("testing", [replace(best, test_batch_size=n) for n in _TEST_BATCH_SIZES])
    return best if eager else trials.best("testing", [best, replace(best, test_compiled=True)])


def best_settings(name: str, out: Path, eager: bool, cores: int) -> TorchSettings:
    with Trials(name, out) as trials:
        best = on_one_core(trials, eager)
        if cores == 1:
            return best
        training = replace(best, test_compiled=False, test_batch_size=50)
        # Several threads run eagerly, since `torch.compile` has been tried only with one.
        in_threads = replace(training, threads=cores, compiled=False)
        spread = trials.best("training", [replace(training, processes=cores), in_threads])
        return replace(
            spread, test_compiled=best.test_compiled, test_batch_size=best.test_batch_size
        )


def _wait_until_idle() -> None:
    """Spares the trials on all cores another program's load, which would spoil them for good."""
    if all(psutil.cpu_percent(0.5) > _BUSY_PERCENT for _ in range(2 * _PATIENCE_SECONDS)):
        sys.exit("The trials on all cores need an idle machine, and this one is busy.")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--out", type=Path, required=True, help="the folder that speed.py gets")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--eager", action="store_true", help="do not try torch.compile: quicker")
    parser.add_argument(
        "--one-core", action="store_true", help="stop before the trials that need an idle machine"
    )
    flags = parser.parse_args()
    if reason := obstacle("pytorch", WORKLOADS["mlp"]):
        parser.error(f"This needs PyTorch, and {reason}")
    for name in flags.workloads:
        cores = 1 if flags.one_core else joblib.cpu_count()
        print(
            f"{name}: {best_settings(name, flags.out, flags.eager, cores).describe()}", flush=True
        )


if __name__ == "__main__":
    main()
