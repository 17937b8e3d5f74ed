"""What personal models cost on the CPU: a round's time over FedAvg's, and 1,000 clients' memory.

    python experiments/benchmarks/personal.py --out DIR

The images are made up. The figures go to personal.json in that folder, and a rerun passes over the
parts that the file has. About five minutes on two cores, on an otherwise idle machine.
"""

import statistics
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

from commands import command, write_images
from parts import start_on_cpu

import fedjax_act as fa
from fedjax_act.config.config import Config
from fedjax_act.training.compiled import CompiledRound
from fedjax_act.training.experiment import build_experiment
from fedjax_act.training.feeds import PlacedRun

# How often each method runs a network on each of a client's samples, in a round of one epoch.
PASSES = {
    "local": 1,
    "lgfedavg": 1,
    "fedbabu": 1,
    "fedproto": 1,
    "ditto": 2,
    "fedrep": 2,
    "perfedavg": 2,
    "apfl": 2,
    "moon": 3,
    "pfedme": 5,
}
_ARGUMENTS = {"fedrep": {"head_epochs": 1}}
_IMAGE = 28, 28, 1
_TRAINING = {"model": "cnn", "partition": "iid", "local_epochs": 1, "batch_size": 10, "lr": 0.005}
_TRAINING |= {"crop_padding": 0, "momentum": 0, "weight_decay": 0}
_ROUNDS = 7
_CLIENTS, _WEIGHTS = 1000, 582_026


def rounds(scratch: Path) -> dict[str, Any]:
    """Times whole rounds of 8 clients with 500 images each. The methods take turns."""
    write_images(path := scratch / "few.npz", 4000, _IMAGE)
    dataset, runs = fa.load_dataset(path), {}
    for name in ("fedavg", *PASSES):
        method = {"algorithm": name, "algorithm_args": _ARGUMENTS.get(name, {})}
        config = Config(
            dataset=str(path), clients=8, participation=1, flip=False, **method | _TRAINING
        )
        experiment = build_experiment(config, dataset)
        compiled = CompiledRound(experiment)
        start = compiled.initial_state(experiment)
        runs[name] = compiled, compiled.to_devices(start, experiment.inputs)
    seconds = {name: [] for name in runs}
    for _ in range(1 + _ROUNDS):
        for name, (compiled, run) in runs.items():
            [trained], spent = compiled.train_round([run])
            runs[name] = compiled, PlacedRun(trained.state, run.inputs)
            seconds[name].append(spent)
    medians = {name: statistics.median(each[1:]) for name, each in seconds.items()}
    return {
        name: {
            "passes": PASSES.get(name, 1),
            "seconds": each,
            "over_fedavg": each / medians["fedavg"],
        }
        for name, each in medians.items()
    }


def memory(scratch: Path) -> dict[str, Any]:
    """Measures whole runs of Ditto, with their tests and checkpoint, that draw nearly everyone."""
    write_images(path := scratch / "many.npz", 20 * _CLIENTS, _IMAGE)
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in _TRAINING.items()]
    flags += [f"--dataset={path}", f"--clients={_CLIENTS}", "--client-test=0.25", "--no-flip"]
    results = {}
    for cohort, count in ((20, 200), (100, 40), (1000, 4)):
        length = [f"--rounds={count}", f"--eval-every={count // 2}"]
        with tempfile.TemporaryDirectory(dir=scratch) as out:
            federation = "--algorithm=ditto", f"--participation={cohort / _CLIENTS}"
            cost = command("run", *flags, *length, *federation, f"--out={out}", cache=scratch / "c")
        results[f"cohorts of {cohort}"] = {
            "weights_gb": 4 * _WEIGHTS * _CLIENTS / 1e9,
            "peak_gb": cost.peak_bytes / 1e9,
            "seconds": cost.seconds,
        }
    return results


PARTS = {"memory": memory, "rounds": rounds}  # A child's peak memory starts from this process's.


def main() -> None:
    wanted, saved = start_on_cpu(__doc__, "personal.json", PARTS)
    with tempfile.TemporaryDirectory() as scratch:
        for part in wanted:
            for name, figures in saved.get(part, partial(PARTS[part], Path(scratch))).items():
                shown = ", ".join(f"{key} {value:.3g}" for key, value in figures.items())
                print(f"  {name}: {shown}", flush=True)


if __name__ == "__main__":
    main()
