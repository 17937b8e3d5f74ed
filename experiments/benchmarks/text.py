"""The LSTM and LoRA beside PyTorch on the CPU, and LoRA's memory for 2 and for 20 clients.

    python experiments/benchmarks/text.py --out DIR --shakespeare TABLE --banking77 FOLDER

The figures go to text.json in that folder, and a rerun passes over the parts that the file has.
It needs torch, transformers and peft, and takes about ten minutes on two idle cores.
"""

import argparse
import multiprocessing
import os
import statistics
import tempfile
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import jax
import joblib
import numpy as np
from commands import command
from saved import Saved, code_checksum
from workload import describe_machine

from fedjax_act.config.config import Config
from fedjax_act.config.parts.data import load_data
from fedjax_act.data.clients import holdings_of
from fedjax_act.training.compiled import CompiledRound
from fedjax_act.training.experiment import Experiment, build_experiment
from fedjax_act.training.feeds import PlacedRun

_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
_PLAIN = {"local_epochs": 1, "momentum": 0, "weight_decay": 0, "server_lr": 1}
_LSTM = _PLAIN | {"task": "next-token", "model": "lstm", "batch_size": 4, "lr": 0.8}
_LORA = _PLAIN | {"init": f"hf:{_ENCODER}", "lora": 8, "label_column": "category"}
_LORA |= {"optimizer": "adamw", "batch_size": 16, "lr": 0.002, "partition": "iid"}
_ROUNDS = 5
# Without it, glibc hands large arrays back to the system, and PyTorch must ask for them again.
_KEEP_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**34)}


class Round(NamedTuple):
    seconds: float
    loss: float


def _in_worker(function: str, *arguments: Any) -> Any:
    import pytorch_text

    return getattr(pytorch_text, function)(*arguments)


class Peer:
    """PyTorch in one or more processes, which divide a round's clients as evenly as they can."""

    def __init__(
        self, stack: ExitStack, config: Config, model: tuple, processes: int, jit: bool
    ) -> None:
        spawn = multiprocessing.get_context("spawn")
        self._batch_size = config.batch_size
        self._pools = [stack.enter_context(ProcessPoolExecutor(1, spawn)) for _ in range(processes)]
        arguments = config.model, model, config.lr, joblib.cpu_count() // processes, jit
        started = [pool.submit(_in_worker, "start", *arguments) for pool in self._pools]
        self.version = [each.result() for each in started][-1]

    def train(self, clients: list[tuple[np.ndarray, np.ndarray]]) -> Round:
        shares = [[] for _ in self._pools]
        for client in sorted(clients, key=lambda client: -len(client[0])):
            min(shares, key=lambda share: sum(len(x) for x, _ in share)).append(client)
        running = [
            pool.submit(_in_worker, "train", share, self._batch_size)
            for pool, share in zip(self._pools, shares, strict=True)
        ]
        seconds, losses = zip(*(each.result() for each in running), strict=True)
        return Round(max(seconds), sum(losses) / sum(len(x) for x, _ in clients))


def our_rounds(experiment: Experiment) -> Iterator[tuple[Round, list]]:
    """Yields each round, with the samples of each of its clients."""
    compiled, train = CompiledRound(experiment), experiment.dataset.train
    run = compiled.to_devices(compiled.initial_state(experiment), experiment.inputs)
    holdings = holdings_of(experiment.clients)
    while True:
        [trained], seconds = compiled.train_round([run])
        run = PlacedRun(trained.state, run.inputs)
        rows = [holdings[client] for client in trained.info.clients.tolist()]
        clients = [(train["x"][own], train["y"][own]) for own in rows]
        yield Round(seconds, float(trained.info.train_loss)), clients


def beside_pytorch(options: dict[str, Any], with_compiled: bool) -> dict[str, Any]:
    """Times our whole rounds and, in turns, PyTorch's bare steps on the same clients."""
    config = Config(**options)
    experiment = build_experiment(config, load_data(config), chosen=options)
    config, form, cores = experiment.config, experiment.parts.form, joblib.cpu_count()
    model = (_ENCODER, config.lora, form.classes) if config.lora else (form.vocabulary,)
    forms = {"one process": (1, False), "a process on each core": (cores, False)}
    if with_compiled:
        forms["compiled, a process on each core"] = cores, True
    os.environ.update(_KEEP_MEMORY)  # Only new processes read it.
    with ExitStack() as stack:
        peers = {name: Peer(stack, config, model, *each) for name, each in forms.items()}
        rounds: dict[str, list[Round]] = {name: [] for name in ("ours", *peers)}
        samples = []
        for _, (ours, clients) in zip(range(1 + _ROUNDS), our_rounds(experiment), strict=False):
            rounds["ours"].append(ours)
            samples.append(sum(len(x) for x, _ in clients))
            for name, peer in peers.items():
                rounds[name].append(peer.train(clients))
    return {
        name: {
            "speed": statistics.median(np.divide(samples, [each.seconds for each in own])[1:]),
            "first_loss": own[0].loss,
            "last_loss": own[-1].loss,
            "version": peers[name].version if name in peers else jax.__version__,
        }
        for name, own in rounds.items()
    }


def memory(flags: argparse.Namespace) -> dict[str, Any]:
    """Measures whole runs of one round, with their test and checkpoint."""
    options = _LORA | {"dataset": flags.banking77, "max_tokens": 32, "participation": 1}
    options |= {"rounds": 1, "local_steps": 2}
    del options["local_epochs"]
    arguments = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    results = {}
    for clients in (2, 20):
        with tempfile.TemporaryDirectory() as scratch:
            own = f"--clients={clients}", f"--out={scratch}/run"
            cost = command("run", *arguments, *own, cache=Path(scratch, "cache"))
        results[f"{clients} clients"] = {"peak_gb": cost.peak_bytes / 1e9}
    return results


def lstm(flags: argparse.Namespace) -> dict[str, Any]:
    """`torch.compile` does not take PyTorch's LSTM, which is one call of oneDNN."""
    options = _LSTM | {"dataset": flags.shakespeare, "participation": 0.009}
    return beside_pytorch(options, with_compiled=False)


def lora(max_tokens: int, flags: argparse.Namespace) -> dict[str, Any]:
    federation = {"dataset": flags.banking77, "clients": 40, "participation": 0.05}
    return beside_pytorch(_LORA | federation | {"max_tokens": max_tokens}, flags.compiled)


# A child's peak memory starts from this process's, so that part is the first.
PARTS = {"memory": memory, "lstm": lstm, "lora": partial(lora, 128), "lora-32": partial(lora, 32)}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--out", type=Path, required=True, help="the folder for text.json")
    parser.add_argument("--shakespeare", required=True, help="the table of shakespeare_roles.py")
    parser.add_argument("--banking77", required=True, help="a folder with train.csv and test.csv")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS), help="these parts")
    parser.add_argument(
        "--compiled",
        action=argparse.BooleanOptionalAction,
        default=True,
        help="also time LoRA under torch.compile, which takes minutes to start",
    )
    flags = parser.parse_args()
    jax.config.update("jax_platforms", "cpu")
    print(describe_machine())
    saved = Saved(flags.out / "text.json", machine=describe_machine(), code=code_checksum())
    for part in flags.only:
        for name, figures in saved.get(part, partial(PARTS[part], flags)).items():
            print(f"  {part}, {name}: {figures}", flush=True)


if __name__ == "__main__":
    main()
