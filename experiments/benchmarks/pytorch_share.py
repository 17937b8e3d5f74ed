"""One of PyTorch's processes, which trains its share of each cohort.

The processes map one file, in which row 0 is the server's model and each further row is one
process's sum of its clients' models. Nothing but clients' numbers goes through a pipe.
"""

import time
from collections.abc import Iterable, Sequence

import numpy as np
import torch
from pytorch_client import Client, StackedClients, Tensors, Trained
from workload import TorchSettings, Workload, load_federation


class Side:
    def __init__(
        self, workload: Workload, federation: str, settings: TorchSettings, number: int
    ) -> None:
        if settings.threads:
            torch.set_num_threads(settings.threads)
        torch.set_flush_denormal(True)  # XLA does so too.
        torch.set_float32_matmul_precision("high" if workload.device == "cuda" else "highest")
        torch.backends.cudnn.benchmark = True
        torch.compiler.reset()
        torch.manual_seed(number)
        kind = StackedClients if settings.stacked > 1 else Client
        self.client = kind(workload, load_federation(federation), settings)
        self.number, self.settings = number, settings
        self.clock = time.perf_counter

    def attach(self, path: str) -> None:
        rows = np.memmap(path, np.float32, "r+").reshape(1 + self.settings.processes, -1)
        self.rows = torch.from_numpy(rows)

    def train(self, holdings: Sequence[np.ndarray], lr: float) -> Trained:
        own = holdings[self.number :: self.settings.processes]
        return self.train_on([self.client.batches(holding) for holding in own], lr)

    def train_on(self, clients: Sequence[Iterable[Tensors]], lr: float) -> Trained:
        server, stacked = self.rows[0].to(self.client.device), self.settings.stacked
        total, results = torch.zeros_like(server), []
        for first in range(0, len(clients), stacked):
            self.client.load(self._unflatten(server))
            side_by_side = clients[first : first + stacked]
            results.append(self.client.train(*side_by_side, lr=lr, clock=self.clock))
            for summed, value in zip(self._unflatten(total), self.client.summed(), strict=True):
                summed += value
        self.rows[1 + self.number] = total
        return Trained(*map(sum, zip(*results, strict=True)))

    def load_server(self) -> None:
        self.client.load(self._unflatten(self.rows[0]))

    def count_correct(self) -> int:
        return self.client.count_correct(self.number, self.settings.processes)

    def _unflatten(self, row: torch.Tensor) -> list[torch.Tensor]:
        shared = self.client.shared()
        parts = row.split([value.numel() for value in shared])
        return [part.view(value.shape) for part, value in zip(parts, shared, strict=True)]
