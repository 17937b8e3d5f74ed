"""All that happens before and between the rounds, on the CPU. It needs no download.

    python experiments/benchmarks/features.py --out DIR

It times commands and Python calls, on a small table and on many images, which are both made up.
Each part's seconds go to features.json in that folder, and a rerun passes over the parts that the
file has. About four minutes on two cores, on an otherwise idle machine.
"""

import json
import re
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import jax
import numpy as np
from commands import Cost, command, metrics
from parts import start_on_cpu
from personal import PASSES

import fedjax_act as fa
from fedjax_act.config.parts.rule import ALGORITHMS
from fedjax_act.nn.kernels.build import uses_kernels

Results = dict[str, Any]
_HOSPITALS = {"a": 303, "b": 294, "c": 123, "d": 200}  # patients, as in the second tutorial
_COMPARED = [name for name in ALGORITHMS if name not in ("centralized", "fedbn", *PASSES)]


class Bench:
    """A scratch folder with the inputs, and a compilation cache that starts empty."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def new(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self.folder))

    def command(self, *arguments: object, **options: Any) -> Cost:
        flags = [f"--{name}={value}" for name, value in options.items()]
        return command(*arguments, *flags, cache=self.folder / "compiled")

    def sweep_file(self, base: dict[str, Any], **grid: list[Any]) -> Path:
        lines = []
        for title, table in (("base", base), ("grid", grid)):
            lines += [f"[{title}]", *(f"{name} = {json.dumps(v)}" for name, v in table.items())]
        (path := self.new() / "sweep.toml").write_text("\n".join(lines))
        return path

    @cached_property
    def small(self) -> dict[str, Any]:
        """The options of 30 rounds on four hospitals' tables."""
        folder, random = self.new(), np.random.default_rng(0)
        header = ",".join([*(f"feature_{number}" for number in range(13)), "label"])
        for name, patients in _HOSPITALS.items():
            features = random.normal(size=(patients, 13))
            labels = features[:, :3].sum(1) + random.normal(size=patients) > 0
            rows = np.column_stack([features, labels])
            np.savetxt(folder / f"{name}.csv", rows, "%.3g", ",", header=header, comments="")
        return {"dataset": str(folder), "rounds": 30, "participation": 1, "local_epochs": 1}

    @cached_property
    def large(self) -> dict[str, Any]:
        """The options of two short rounds of a narrow ConvNet4, on data of CIFAR-100's size."""
        path, random, arrays = self.folder / "images.npz", np.random.default_rng(0), {}
        for split, count in (("train", 50_000), ("test", 10_000)):
            arrays[f"x_{split}"] = random.integers(256, size=(count, 32, 32, 3), dtype=np.uint8)
            arrays[f"y_{split}"] = random.integers(100, size=count)
        np.savez(path, **arrays)
        short = {"rounds": 2, "participation": 0.04, "local_epochs": 1}
        return {"dataset": str(path), "width": 8, **short}


def starts(bench: Bench) -> Results:
    """Times commands up to the end of their first round, from an empty cache and a full one."""
    commands = {
        "table": bench.small,
        "resnet20": {"preset": "quick", "model": "resnet20", "rounds": 1},
        "readme": {"act": "tanh", "rounds": 1},
    }
    results = {}
    for name, options in commands.items():
        for cache in ("cold", "warm"):
            cost = bench.command("run", **options, out=bench.new())
            first = next(seconds for seconds, line in cost.printed if line.startswith("Round 1/"))
            results[f"{name}, {cache}"] = {"first_round": first, **_seconds(cost)}
    return results


def sweeps(bench: Bench) -> Results:
    """Times sweeps beside what `--dry-run` announces, and the tuned sweep of `recommend`."""
    rates = [0.001, 0.002, 0.003, 0.005, 0.01, 0.02, 0.03, 0.05]
    files = {
        "40 tiny runs": bench.sweep_file(bench.small, lr=rates, seed=[0, 1, 2, 3, 4]),
        "2 larger runs": bench.sweep_file({"preset": "quick", "act": "tanh"}, seed=[0, 1]),
    }
    results = {}
    for name, file in files.items():
        said = bench.command("sweep", file, "--dry-run", out=bench.new()).printed[-1][1]
        announced = 60 * float(re.findall(r"About ([\d.]+) minutes", said)[0])
        cost = bench.command("sweep", file, out=bench.new())
        results[name] = {"announced": announced, **_seconds(cost)}
    cost = bench.command("recommend", dataset=bench.small["dataset"], out=bench.new())
    return results | {"recommend": _seconds(cost)}


def median(bench: Bench) -> Results:
    """Times the compilation of a run under the median, for cohorts around a power of two."""
    results = {}
    for cohort in (64, 65):
        options = bench.small | {"partition": "iid", "clients": cohort, "rounds": 1}
        cost = bench.command("run", **options, robust="median", out=(out := bench.new()))
        compiling = json.loads((out / "summary.json").read_text())["compile_seconds"]
        results[f"cohort {cohort}"] = {"compiling": compiling, "peak_gb": cost.peak_bytes / 1e9}
    return results


def features(size: str, bench: Bench) -> Results:
    """Times each feature on one run. A report gets 16 or 400 copies of it, as other settings."""
    options, run = getattr(bench, size), bench.new()
    bench.command("run", **options, out=run)
    study = _copies(run, bench.new(), seeds=4 if size == "small" else 100)
    longer = options | {"rounds": options["rounds"] + 1}
    commands = {
        "load the data": partial(bench.command, "run", "--dry-run", **options),
        "resume for a round": partial(bench.command, "run", "--resume", **longer, out=run),
        "analyze": partial(bench.command, "analyze", run, clients=4, grid=11),
        "export": partial(bench.command, "export", run),
        "report": partial(bench.command, "report", study),
    }
    results = {f"command: {name}": _seconds(each()) for name, each in commands.items()}

    saved, data = fa.load_run(run), fa.load_dataset(options["dataset"])
    model = saved.model(data)
    pair = jax.tree.map(lambda leaf: np.stack([leaf, leaf / 2]), saved.variables)
    calls = {
        "load_dataset": partial(fa.load_dataset, options["dataset"]),
        "load_run": partial(fa.load_run, run),
        "evaluate": partial(fa.evaluate, model, saved.variables, data.test),
        "layer_cka": partial(fa.layer_cka, model, pair, data.test["x"][:500]),
        "write_report": partial(fa.write_report, study),
    }
    for name, call in calls.items():
        results[f"python: {name}"] = {"first": _timed(call), "again": _timed(call)}
    return results


def algorithms(size: str, bench: Bench) -> Results:
    """Returns each algorithm's round over FedAvg's. A worker on each core trains them."""
    options = getattr(bench, size)
    if size == "large":  # Every client takes the same steps, and the test is short.
        options = {"preset": "quick", "act": "tanh", "width": 32, "rounds": 5}
    out = bench.new()
    bench.command("sweep", bench.sweep_file(options, algorithm=_COMPARED), workers=2, out=out)
    rounds = {}
    for name in _COMPARED:
        rounds[name] = statistics.median(n["seconds"] for n in metrics(out / f"algorithm={name}"))
    return {
        name: {"round": seconds, "over_fedavg": seconds / rounds["fedavg"]}
        for name, seconds in rounds.items()
    }


PARTS = {
    "starts": starts,
    "sweeps": sweeps,
    "median": median,
    **{f"features-{size}": partial(features, size) for size in ("small", "large")},
    **{f"algorithms-{size}": partial(algorithms, size) for size in ("small", "large")},
}


def _seconds(cost: Cost) -> Results:
    return {"seconds": cost.seconds, "processor_seconds": cost.processor_seconds}


def _timed(call: Callable[[], Any]) -> float:
    started = time.perf_counter()
    jax.block_until_ready(call())
    return time.perf_counter() - started


def _copies(run: Path, study: Path, seeds: int) -> Path:
    config = json.loads((run / "config.json").read_text())
    for act in ("relu", "tanh", "gelu", "hardtanh"):
        for seed in range(seeds):
            copy = study / f"{act}-{seed}"
            shutil.copytree(run, copy, ignore=shutil.ignore_patterns("checkpoints", "*.png"))
            changes = {"act": act, "seed": seed % 5, "lr": config["lr"] * (1 + seed // 5)}
            (copy / "config.json").write_text(json.dumps(config | changes))
    return study


def main() -> None:
    wanted, saved = start_on_cpu(__doc__, "features.json", PARTS)
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(Path(folder))
        uses_kernels()  # Building them is no part of any figure.
        for part in wanted:
            print(f"\n{part}")
            for name, figures in saved.get(part, partial(PARTS[part], bench)).items():
                shown = ", ".join(f"{key} {value:.3g}" for key, value in figures.items())
                print(f"  {name}: {shown}", flush=True)


if __name__ == "__main__":
    main()
