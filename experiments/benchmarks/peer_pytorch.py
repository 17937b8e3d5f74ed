"""FedAvg in plain PyTorch, in one process or several. It shares no code with the package.

A round's speed is that of its bare steps: the forward pass, the backward pass and the optimiser, in
the process that spent longest on them. Drawing, augmenting and standardising the batches, and
loading and averaging the weights, are off that clock.
"""

import random
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from typing import Any

import numpy as np
import pytorch_models
import pytorch_share
import torch
from pytorch_client import Trained, tensors
from worker import Worker
from workload import Batch, RoundResult, TorchSettings, Weights, Workload, load_federation


class Side:
    def __init__(self, workload: Workload, federation: str, settings: TorchSettings) -> None:
        self.workload, self.path = workload, federation
        self.federation = load_federation(federation)
        self.random, self.held = random.Random(0), ExitStack()
        self.configure(settings)

    def configure(self, settings: TorchSettings) -> None:
        """Starts again from the first weights. This process is number 0, and starts the others."""
        self.held.close()
        self.threads = self.held.enter_context(ThreadPoolExecutor(settings.processes))
        arguments = self.workload, self.path, settings
        starting = [
            self.threads.submit(Worker, "pytorch_share", *arguments, number, environment={})
            for number in range(1, settings.processes)
        ]
        self.own, self.rounds_done = pytorch_share.Side(*arguments, 0), 0
        self.others = [self.held.enter_context(each.result()) for each in starting]
        first = torch.cat([value.flatten() for value in self.own.client.shared()])
        path = f"{self.held.enter_context(tempfile.TemporaryDirectory())}/weights"
        np.memmap(path, np.float32, "w+", shape=(1 + settings.processes, len(first)))
        self._in_all("attach", path)
        self.own.rows[0] = first

    def version(self) -> str:
        return f"PyTorch {torch.__version__}"

    def train_round(self) -> RoundResult:
        return self.train_on(self.random.sample(self.federation.holdings, self.workload.cohort))

    def train_on(self, holdings: list[np.ndarray]) -> RoundResult:
        started = time.perf_counter()
        return self._finish(self._in_all("train", holdings, self._lr()), len(holdings), started)

    def replay_round(self, clients: list[int], recorded: list[Batch]) -> RoundResult:
        """Trains on the other side's batches, less their padding, in this process alone."""
        stream, batch_size, cohort = iter(recorded), self.workload.batch_size, []
        for client in clients:
            size = len(self.federation.holdings[client])
            real = [min(batch_size, size - start) for start in range(0, size, batch_size)]
            batches = zip(real * self.workload.epochs, stream, strict=False)
            cohort.append([tensors((x[:count], y[:count])) for count, (x, y) in batches])
        started = time.perf_counter()
        return self._finish([self.own.train_on(cohort, self._lr())], len(cohort), started)

    def weights(self) -> Weights:
        return [view.detach().numpy() for view in pytorch_models.flax_views(self.own.client.model)]

    def test_accuracy(self) -> float:
        return sum(self._in_all("count_correct")) / len(self.federation.test[1])

    def _lr(self) -> float:
        cuts = sum(self.rounds_done >= milestone for milestone in self.workload.lr_milestones)
        return self.workload.lr * 0.1**cuts

    def _in_all(self, method: str, *arguments: Any) -> list[Any]:
        """Calls a method of every process's share at the same time."""
        calls = [self.threads.submit(other, method, *arguments) for other in self.others]
        return [getattr(self.own, method)(*arguments), *(call.result() for call in calls)]

    def _finish(self, shares: list[Trained], cohort: int, started: float) -> RoundResult:
        self.own.rows[0] = self.own.rows[1:].sum(0) / cohort
        self._in_all("load_server")
        self.rounds_done += 1
        images = sum(share.images for share in shares)
        return RoundResult(
            images=images,
            seconds=time.perf_counter() - started,
            step_seconds=max(share.seconds for share in shares),
            train_loss=sum(share.loss_sum for share in shares) / images,
        )
