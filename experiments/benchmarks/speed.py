"""FedAvg's rounds on CIFAR-10, on the CPU, beside PyTorch at its best and other simulators.

    pip install -e ".[bench]"
    python experiments/benchmarks/speed.py --data-dir DIR --out DIR

It first makes the trials of choose.py, unless the folder has them. Each workload's figures then go
to speed.json there, and a rerun passes over the workloads that the file has.
"""

import argparse
import sys
import tempfile
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import joblib
from choose import best_settings
from saved import Saved, code_checksum
from sides import PACKAGES, obstacle, start_earlier, start_ours, start_peer
from timing import Timed, has_learnt
from worker import SideError
from workload import WORKLOADS, TorchSettings, describe_machine

OURS, EARLIER = "ours", "earlier"


def compare(name: str, flags: argparse.Namespace) -> dict[str, Any]:
    """Times every side on one workload. They take turns, round by round."""
    cores = joblib.cpu_count()
    workload = replace(WORKLOADS[name], data_dir=flags.data_dir).filling(cores)
    obstacles = {peer: obstacle(peer, workload) for peer in flags.peers}
    peers = [peer for peer, reason in obstacles.items() if reason is None]
    for peer in obstacles.keys() - peers:
        print(f"  Without {peer}: {obstacles[peer]}")
    settings = TorchSettings()
    if set(peers) - {"fedjax"}:
        settings = best_settings(name, flags.out, flags.eager, cores)
    with ExitStack() as stack:
        federation = f"{stack.enter_context(tempfile.TemporaryDirectory())}/federation.joblib"
        sides = {OURS: stack.enter_context(Timed(partial(start_ours, workload)))}
        sides[OURS].side("save_federation", federation)
        starts = {EARLIER: partial(start_earlier, workload, flags.earlier)} if flags.earlier else {}
        for peer in peers:
            starts[peer] = partial(start_peer, peer, workload, federation, settings, flags.out)
        sides |= {label: stack.enter_context(Timed(start)) for label, start in starts.items()}
        for _ in range(flags.rounds):
            for timed in sides.values():
                timed.train()
        figures = {label: timed.figures() for label, timed in sides.items()}
        for label, timed in sides.items():
            figures[label]["accuracy"] = timed.accuracy()
            if label in (OURS, "pytorch"):
                figures[label]["test_speed"] = timed.test_speed()
    return {"cohort": workload.cohort, "pytorch_settings": settings.describe(), "sides": figures}


def show(result: dict[str, Any]) -> None:
    print(f"  PyTorch's settings: {result['pytorch_settings']}")
    for label, side in result["sides"].items():
        lead = result["sides"][OURS]["speed"] / side["speed"]
        testing = f", testing {side['test_speed']:,.0f}" if "test_speed" in side else ""
        print(
            f"  {label:<8} {side['speed']:>7,.0f} images a second (our lead {lead:.2f}){testing}, "
            f"first round {side['first_round_seconds']:.0f} s, {side['peak_gigabytes']:.2f} GB, "
            f"accuracy {side['accuracy']:.1%}"
        )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--data-dir", help="holds cifar-10-batches-bin; default: download")
    parser.add_argument("--out", type=Path, default=Path("runs/speed"), help="for the results")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--peers", nargs="*", choices=PACKAGES, default=["pytorch"])
    parser.add_argument("--rounds", type=int, default=5, help="timed rounds on each side")
    parser.add_argument("--eager", action="store_true", help="do not try torch.compile: quicker")
    parser.add_argument("--earlier", type=Path, help="a checkout of another version, to time too")
    flags = parser.parse_args()
    if flags.earlier and not (flags.earlier / "experiments/benchmarks/ours.py").exists():
        parser.error(f"--earlier: {flags.earlier} is no checkout of this project.")
    if flags.rounds < 3:
        parser.error("--rounds must be at least 3, for a median.")
    sys.stdout.reconfigure(line_buffering=True)
    saved = Saved(
        flags.out / "speed.json",
        machine=describe_machine(),
        code=code_checksum(),
        peers=sorted(flags.peers) + ([EARLIER] if flags.earlier else []),
        rounds=flags.rounds,
        eager=flags.eager,
    )
    print(describe_machine())
    faults = []
    for name in flags.workloads:
        print(name)
        try:
            result = saved.get(name, partial(compare, name, flags))
        except SideError as error:  # The other workloads are still worth their time.
            print(error, file=sys.stderr)
            faults.append(f"A side failed on {name}, so nothing of it is saved.")
            continue
        show(result)
        for label, figures in result["sides"].items():
            if not has_learnt(figures):
                faults.append(f"On {name}, {label} did not learn, so its speed means nothing.")
    if faults:
        sys.exit("\n".join(faults))


if __name__ == "__main__":
    main()
