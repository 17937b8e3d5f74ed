"""Every workload on one NVIDIA GPU beside PyTorch at its best, and the paper's 200 rounds.

    python experiments/benchmarks/gpu.py --out DIR

The figures go to gpu-PRECISION.json there as they come, with our profiles by kernel, and a rerun
goes on. The sides of several workloads start and compile at the same time, and are then timed one
at a time. To try the command without a GPU, add: --device=cpu --small --workloads mlp
"""

import argparse
import math
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path

import commands
import images
from gpu_summary import LOOP, OURS, PAPER, summary
from saved import Saved, code_checksum
from sides import describe_device, obstacle, start_ours, start_peer
from time_limit import add_minutes, time_limit
from timing import Figures, Timed
from worker import SideError, Worker
from workload import WORKLOADS, TorchSettings, Workload, describe_machine

_COHORT = 20  # as in the paper
_MOST_STACKED_IMAGES = 640  # under `vmap`. More would not leave memory for the other sides.
_PROCESSES = 4


def pytorch_forms(workload: Workload) -> dict[str, TorchSettings]:
    """Returns the ways in which PyTorch runs. On a CPU they lack their CUDA graphs."""
    tuned = TorchSettings(threads=1, channels_last=True, graphs=workload.device == "cuda")
    room = _MOST_STACKED_IMAGES // workload.batch_size
    most = max(count for count in range(1, room + 1) if workload.cohort % count == 0)
    stacked = replace(tuned, channels_last=False, stacked=most)
    return {
        LOOP: TorchSettings(threads=1),
        "graphs": tuned,
        "compiled graphs": replace(tuned, compiled=True),
        "vmap in graphs": stacked,
        "vmap in compiled graphs": replace(stacked, compiled=True),
        "graphs in several processes": replace(tuned, processes=min(_PROCESSES, workload.cohort)),
    }


def time_the_paper(flags: argparse.Namespace, source: images.Images, scratch: Path) -> Figures:
    """Times the whole command, from an empty compilation cache, with its tests and checkpoints."""
    run = scratch / "paper"
    arguments = ["run", "--preset=paper", "--act=tanh", f"--precision={flags.precision}"]
    arguments += [f"--dataset={source.dataset}", f"--out={run}"]
    if source.data_dir:
        arguments += [f"--data-dir={source.data_dir}"]
    if flags.small:
        arguments += ["--rounds=2", "--width=4", "--local-epochs=1", "--partition=iid"]
    started, first = time.perf_counter(), None
    process = commands.start(*arguments, cache=scratch / "cache", device=flags.device)
    while process.poll() is None:
        time.sleep(0.02)
        log = run / "metrics.jsonl"
        if first is None and log.exists() and log.stat().st_size:
            first = time.perf_counter() - started
    if process.returncode or first is None:
        return {"error": f"fedjax-act {' '.join(arguments)} ended with code {process.returncode}."}
    return {
        "rounds": len(commands.metrics(run)),
        "seconds": round(time.perf_counter() - started, 1),
        "first_round_seconds": round(first, 1),
        "training_seconds_a_round": commands.round_seconds(run),
    }


def sides_of(
    name: str, flags: argparse.Namespace, source: images.Images
) -> dict[str, Callable[[], Worker]]:
    """Returns how to start each side of a workload, by the name of its result."""
    workload = source.given_to(WORKLOADS[name])
    workload = replace(workload, device=flags.device, precision=flags.precision)
    workload = replace(workload, cohort=2) if flags.small else workload.filling(_COHORT)
    peer = partial(start_peer, "pytorch", workload, source.federation(workload))
    return {f"{name}: {OURS}": partial(start_ours, workload)} | {
        f"{name}: {form}": partial(peer, settings, flags.out)
        for form, settings in pytorch_forms(workload).items()
    }


def time_sides(starts: dict[str, Callable[[], Worker]], saved: Saved) -> None:
    with ThreadPoolExecutor(len(starts)) as pool:
        starting = {label: pool.submit(Timed, start) for label, start in starts.items()}
    for label, started in starting.items():
        try:
            with started.result() as timed:
                timed.train(3)
                figures = timed.figures() | {"accuracy": timed.accuracy()}
                saved.put(label, figures)
                if label.endswith(OURS):
                    saved.put(label, figures | {"profile": timed.side("profile")})
        except SideError as error:  # `vmap` cannot take PyTorch's LSTM, for one.
            saved.put(label, saved.results.get(label, {}) | {"error": str(error)})
        print(f"  {label}: {saved.results[label].get('speed', 'failed')}")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--out", type=Path, required=True, help="the folder for the results")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    parser.add_argument(
        "--precision",
        choices=("float32", "bfloat16"),
        default="float32",
        help="with float32, both sides round their products' inputs to TensorFloat-32",
    )
    parser.add_argument(
        "--at-once", type=int, default=3, help="workloads that start together; 1 needs least memory"
    )
    parser.add_argument("--retry", action="store_true", help="run the sides that failed again")
    images.add_flags(parser)
    add_minutes(parser)
    flags = parser.parse_args()
    if flags.at_once < 1:
        parser.error("--at-once must be at least 1.")
    if reason := obstacle("pytorch", WORKLOADS["mlp"]):
        parser.error(f"This needs PyTorch, and {reason}")
    sys.stdout.reconfigure(line_buffering=True)
    saved = Saved(
        flags.out / f"gpu-{flags.precision}.json",
        machine=describe_machine(),
        device=describe_device(flags.device),
        code=code_checksum(),
        images=images.Images.describe(flags),
    )

    def is_due(label: str) -> bool:
        return label not in saved.results or (flags.retry and "error" in saved.results[label])

    with tempfile.TemporaryDirectory() as scratch, time_limit(flags.minutes):
        source = images.Images(flags, scratch)
        waves = math.ceil(len(flags.workloads) / flags.at_once)
        for wave in range(waves):
            starts = {}
            for name in flags.workloads[wave::waves]:  # This parts the first, which are largest.
                starts |= sides_of(name, flags, source)
            if due := {label: start for label, start in starts.items() if is_due(label)}:
                time_sides(due, saved)
        if is_due(PAPER):
            saved.put(PAPER, time_the_paper(flags, source, Path(scratch)))
    forms = list(pytorch_forms(WORKLOADS["mlp"]))
    print("\n".join(summary(saved.results, flags.workloads, forms)))


if __name__ == "__main__":
    main()
