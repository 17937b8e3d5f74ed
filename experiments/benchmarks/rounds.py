"""Our rounds on CIFAR-10, on the CPU: agreement with PyTorch, memory by cohort, and PN's cost.

    pip install -e ".[bench]"
    python experiments/benchmarks/rounds.py --data-dir DIR

5 to 10 minutes on two cores, on an otherwise idle machine. docs/benchmarks.md has the timings.
"""

import argparse
import sys
import tempfile
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import numpy as np
from sides import obstacle, start_ours, start_peer
from workload import TorchSettings, Weights, Workload, describe_machine, load_federation

PARTS = ("agreement", "memory", "pn")
MODELS = ("convnet4", "resnet20", "vgg16", "mobilenetv2")
TOLERANCE = 5  # times what rounding alone does to PyTorch


def distance(left: Weights, right: Weights) -> float:
    pairs = zip(left, right, strict=True)
    return float(np.sqrt(sum(np.square(a - b).sum() for a, b in pairs)))


def agreement(workload: Workload) -> bool:
    print("\nAgreement, from the same weights and batches")
    gaps = []
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        federation = str(scratch / "federation.joblib")
        ours = stack.enter_context(start_ours(workload, started=False))
        ours("record_batches")
        ours("start")
        ours("save_federation", federation)
        # Another order of sums shows what rounding does.
        peer, twin = (
            stack.enter_context(start_peer("pytorch", workload, federation, settings, scratch))
            for settings in (
                TorchSettings(),
                TorchSettings(channels_last=True, piece=workload.pieces[-1]),
            )
        )
        for round in (1, 2, 3):
            our, batches = ours("train_round"), ours("take_batches")
            their = peer("replay_round", our.clients, batches)
            twin("replay_round", our.clients, batches)
            weights = peer("weights")
            moved = distance(load_federation(federation).weights, weights)
            gap, floor = (distance(side("weights"), weights) / moved for side in (ours, twin))
            gaps.append(gap / floor)
            print(
                f"  round {round}: loss {our.train_loss:.6f} against {their.train_loss:.6f}; "
                f"the weights differ by {gap:.1e} of the distance moved, "
                f"and PyTorch's from its own in another layout by {floor:.1e}"
            )
    return all(gap < TOLERANCE for gap in gaps)


def memory(workload: Workload) -> None:
    print("\nPeak memory of a round, with CIFAR-10 loaded")
    for cohort in (2, 20):
        with start_ours(replace(workload, cohort=cohort, epochs=1)) as ours:
            ours("train_round")
            print(f"  cohort of {cohort}: {ours.peak_gigabytes():.2f} GB")


def pn_cost(workload: Workload, rounds: int) -> None:
    print("\nPN against BatchNorm, in alternating rounds")
    with (
        start_ours(replace(workload, norm="pn")) as pn,
        start_ours(replace(workload, norm="bn")) as bn,
    ):
        seconds = [[side("train_round").seconds for side in (pn, bn)] for _ in range(rounds)]
    pn_seconds, bn_seconds = np.median(seconds, axis=0)
    print(f"  {pn_seconds:.2f} s against {bn_seconds:.2f} s: {pn_seconds / bn_seconds:.2f} times")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--data-dir", help="holds cifar-10-batches-bin; default: download")
    parser.add_argument("--model", choices=MODELS, default="convnet4")
    parser.add_argument("--act", choices=("tanh", "hardtanh", "relu"), default="tanh")
    parser.add_argument("--width", type=int, help="default: the model's own")
    parser.add_argument("--cohort", type=int, default=2, help="clients a round, of 500 images")
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=7, help="timed rounds on each side")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    flags = parser.parse_args()
    if flags.rounds < 3:
        parser.error("--rounds must be at least 3, for a median.")
    workload = Workload(
        data_dir=flags.data_dir,
        model=flags.model,
        act=flags.act,
        width=flags.width,
        cohort=flags.cohort,
        epochs=flags.epochs,
        partition="dirichlet",
        lr_milestones=(2,),  # Early, so that the comparison of weights covers the schedule.
    )
    if "agreement" in flags.only and (reason := obstacle("pytorch", workload)):
        parser.error(f"The agreement needs PyTorch, and {reason}")
    print(describe_machine())
    if "agreement" in flags.only and not agreement(workload):
        sys.exit("The two sides differ by more than rounding explains.")
    if "memory" in flags.only:
        memory(workload)
    if "pn" in flags.only:
        pn_cost(workload, flags.rounds)


if __name__ == "__main__":
    main()
