"""One workload on 1, 2, 4, 8 and 16 cores, beside PyTorch with a process on each.

    python experiments/benchmarks/cores.py --out DIR

Every count of cores trains the same cohort. The figures go to cores.json there as they come, and a
rerun goes on. It needs Linux, where a process can be held to some of the cores.
"""

import argparse
import os
import re
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import images
from saved import Saved, code_checksum
from sides import obstacle, start_ours, start_peer
from time_limit import add_minutes, time_limit
from timing import Figures, Timed
from worker import Worker
from workload import WORKLOADS, TorchSettings, describe_machine

COUNTS = 1, 2, 4, 8, 16


def whole_cores_first() -> list[int]:
    """Returns the processors that this may use, with each core's second thread at the end."""

    def is_second_thread(number: int) -> bool:
        siblings = Path(f"/sys/devices/system/cpu/cpu{number}/topology/thread_siblings_list")
        first = re.split("[-,]", siblings.read_text())[0] if siblings.exists() else number
        return number != int(first)

    return sorted(sorted(os.sched_getaffinity(0)), key=is_second_thread)


def measure(start: Callable[[], Worker], processors: list[int]) -> Figures:
    os.sched_setaffinity(0, processors)  # The side's processes inherit it.
    with Timed(start) as timed:
        timed.train(3)
        return timed.figures()


def show(results: dict[str, Figures]) -> None:
    print("| Cores | Ours, images a second | Over one core | PyTorch's bare steps | Our lead |")
    ours = {count: results[f"ours on {count}"] for count in COUNTS if f"ours on {count}" in results}
    for count, our in ours.items():
        gain = f"{our['speed'] / ours[1]['speed']:.2f}" if 1 in ours else ""
        their = results.get(f"pytorch on {count}", {}).get("speed")
        peer = f"{their:,.0f} | {our['speed'] / their:.2f}" if their else " | "
        print(f"| {count} | {our['speed']:,.0f} | {gain} | {peer} |")
    losses = {our["train_loss"] for our in ours.values()}
    if len(losses) > 1:
        sys.exit(f"Our last training loss depends on the number of cores: {sorted(losses)}.")
    if len(ours) > 1:
        print("Our last training loss is the same on each number of cores.")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--out", type=Path, required=True, help="the folder for the results")
    parser.add_argument("--workload", choices=WORKLOADS, default="user-cnn")
    images.add_flags(parser)
    add_minutes(parser)
    flags = parser.parse_args()
    if sys.platform != "linux":
        parser.error("Only on Linux can a process be held to some of the cores.")
    sys.stdout.reconfigure(line_buffering=True)
    saved = Saved(
        flags.out / "cores.json",
        machine=describe_machine(),
        code=code_checksum(),
        workload=flags.workload,
        images=images.Images.describe(flags),
    )
    print(describe_machine())
    processors = whole_cores_first()
    counts = [count for count in COUNTS if count <= len(processors)]
    with tempfile.TemporaryDirectory() as scratch, time_limit(flags.minutes):
        source = images.Images(flags, scratch)
        workload = source.given_to(WORKLOADS[flags.workload]).filling(counts[-1])
        starts = {("ours", count): partial(start_ours, workload) for count in counts}
        if reason := obstacle("pytorch", workload):
            print(f"Without PyTorch: {reason}")
        else:
            peer = partial(start_peer, "pytorch", workload, source.federation(workload))
            for count in counts:
                settings = TorchSettings(processes=count, threads=1, channels_last=True)
                starts["pytorch", count] = partial(peer, settings, flags.out)
        for (side, count), start in starts.items():
            figures = saved.get(f"{side} on {count}", partial(measure, start, processors[:count]))
            print(f"  {side} on {count}: {figures['speed']:,.0f} images a second")
    show(saved.results)


if __name__ == "__main__":
    main()
