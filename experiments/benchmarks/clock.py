"""What a clock costs on the CPU: images a second beside FedAvg's, and a round among many clients.

    python experiments/benchmarks/clock.py --out DIR

Each figure is from whole runs of `fa.run`, from the end of a warm-up to the round before the last,
so it includes the host's work and no test. The images are made up. The figures go to clock.json in
that folder, and a rerun passes over the parts that the file has. About ten minutes on two cores,
on an otherwise idle machine.
"""

import statistics
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any

from commands import write_images
from parts import start_on_cpu

import fedjax_act as fa

_TIMED = {"timing": "lognormal:1"}
_BUFFERED = _TIMED | {"algorithm": "fedbuff"}
# Each has the number of replies in a round, by which all train about as many images.
METHODS = {
    "fedavg": (20, {}),
    "timed": (20, _TIMED),
    "oort": (20, _TIMED | {"selection": "oort"}),
    "fedbuff": (10, _BUFFERED),
    "fedbuff-100": (10, _BUFFERED | {"concurrency": 100}),
    "fedbuff-2": (2, _BUFFERED | {"buffer": 2}),
    "fedasync": (1, _TIMED | {"algorithm": "fedasync"}),
}
# Each has the number of jobs that are timed.
MODELS = {"mlp": 600, "cnn": 120, "resnet20": 40}
_TRAINING = {"partition": "iid", "local_epochs": 1, "batch_size": 32, "lr": 0.001}
_CLIENTS, _SAMPLES = 200, 128
_POPULATIONS = 1000, 100_000
_TURNS = 3


def timed_run(rounds: int, **options: Any) -> tuple[float, float]:
    """Returns the images a second, and the seconds of a round."""
    warm_up, ends = 1 + rounds // 4, []
    rounds += warm_up + 2  # The device is a round ahead, so the last test delays two records.
    with tempfile.TemporaryDirectory() as out:
        run = fa.run(
            **_TRAINING | options,
            rounds=rounds,
            eval_every=rounds,
            out=out,
            quiet=True,
            callbacks=[lambda _: ends.append(time.perf_counter())],
        )
    lines, seconds = run.metrics[warm_up:-2], ends[-3] - ends[warm_up - 1]
    return sum(line["images"] for line in lines) / seconds, seconds / len(lines)


def speed(model: str, scratch: Path) -> dict[str, float]:
    """Gives each method's images a second. The methods take turns."""
    path = scratch / "images.npz"
    federation = {"dataset": str(path), "clients": _CLIENTS, "participation": 20 / _CLIENTS}
    speeds = {name: [] for name in METHODS}
    for _ in range(_TURNS):
        for name, (replies, method) in METHODS.items():
            rounds = MODELS[model] // replies
            speeds[name].append(timed_run(rounds, model=model, **federation, **method)[0])
    return {name: statistics.median(each) for name, each in speeds.items()}


def population(scratch: Path) -> dict[str, float]:
    """Gives the milliseconds of a round whose training is so small that all else would show."""
    methods = {"fedbuff": {}, "power-of-choice": {"selection": "power-of-choice"}}
    times = {}
    for _ in range(_TURNS):
        for name, method in methods.items():
            for clients in _POPULATIONS:
                federation = {"dataset": str(scratch / f"{clients}.npz"), "clients": clients}
                options = _BUFFERED | method | federation | {"concurrency": 100, "model": "mlp"}
                times.setdefault(f"{name}, {clients}", []).append(timed_run(2000, **options)[1])
    return {name: 1000 * statistics.median(each) for name, each in times.items()}


PARTS = {**{model: partial(speed, model) for model in MODELS}, "population": population}


def main() -> None:
    wanted, saved = start_on_cpu(__doc__, "clock.json", PARTS)
    with tempfile.TemporaryDirectory() as scratch:
        write_images(Path(scratch, "images.npz"), _CLIENTS * _SAMPLES)
        for clients in _POPULATIONS:
            write_images(Path(scratch, f"{clients}.npz"), 8 * clients, (8, 8, 1))
        for part in wanted:
            figures = saved.get(part, partial(PARTS[part], Path(scratch)))
            print(f"{part}: " + ", ".join(f"{n} {x:,.5g}" for n, x in figures.items()), flush=True)


if __name__ == "__main__":
    main()
