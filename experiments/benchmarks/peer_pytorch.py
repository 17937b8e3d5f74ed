"""FedAvg in plain PyTorch, on the CPU. It shares no code with the package."""

import time
from collections.abc import Iterable, Iterator

import numpy as np
import pytorch_models
import torch
from torch import nn
from workload import Batch, Federation, RoundResult, Weights, Workload

Tensors = tuple[torch.Tensor, torch.Tensor]


class Side:
    def __init__(self, workload: Workload, federation: Federation) -> None:
        self.workload, self.federation = workload, federation
        self.images, self.labels = _tensors(federation.train)
        self.mean = torch.tensor(federation.mean).view(1, 3, 1, 1)
        self.deviation = torch.tensor(federation.deviation).view(1, 3, 1, 1)
        torch.manual_seed(0)
        self.configure(channels_last=False, compiled=False, piece=workload.batch_size)

    def version(self) -> str:
        return f"PyTorch {torch.__version__} with {torch.get_num_threads()} threads"

    def configure(self, channels_last: bool, compiled: bool, piece: int) -> None:
        """Start again from the first weights, with these speed settings."""
        self.layout = torch.channels_last if channels_last else torch.contiguous_format
        model = pytorch_models.build(self.workload.model, self.workload.act, self.federation.width)
        _assign(model.parameters(), map(_from_flax, self.federation.weights))
        self.model = model.to(memory_format=self.layout)
        torch.compiler.reset()
        self.forward = torch.compile(self.model, dynamic=False) if compiled else self.model
        self.piece, self.rounds_done = piece, 0

    def try_settings(self, channels_last: bool, compiled: bool, piece: int) -> float:
        """Images a second in the best of three short trials."""
        self.configure(channels_last, compiled, piece)
        holding = self.federation.holdings[0][: 2 * self.workload.batch_size]
        trials = [self._round([0], [self._batches(holding)]) for _ in range(3)]
        return max(trial.images / trial.seconds for trial in trials)

    def warm_up(self) -> float:
        """Meet every batch shape once, without training."""
        started = time.perf_counter()
        for images, labels in self._batches(self.federation.holdings[0]):
            self._accumulate_gradient(images, labels)
        return time.perf_counter() - started

    def train_round(self, clients: list[int]) -> RoundResult:
        return self._round(clients, [self._batches(self.federation.holdings[c]) for c in clients])

    def replay_round(self, clients: list[int], recorded: list[Batch]) -> RoundResult:
        """Train on the other side's batches, less their padding."""
        stream, batch_size, cohort = iter(recorded), self.workload.batch_size, []
        for client in clients:
            size = len(self.federation.holdings[client])
            real = [min(batch_size, size - start) for start in range(0, size, batch_size)]
            batches = zip(real * self.workload.epochs, stream, strict=False)
            cohort.append([_tensors((x[:count], y[:count])) for count, (x, y) in batches])
        return self._round(clients, cohort)

    def weights(self) -> Weights:
        return [_to_flax(parameter.detach()) for parameter in self.model.parameters()]

    @torch.no_grad()
    def test_accuracy(self) -> float:
        images, labels = _tensors(self.federation.test)
        self.model.eval()
        guesses = [self.model(self._standardize(part)).argmax(1) for part in images.split(50)]
        return (torch.cat(guesses) == labels).float().mean().item()

    def _round(self, clients: list[int], cohort: list[Iterable[Tensors]]) -> RoundResult:
        started = time.perf_counter()
        workload, parameters = self.workload, list(self.model.parameters())
        rate = workload.lr * (0.1 if self.rounds_done >= workload.lr_milestone else 1)
        shared = parameters + [b for b in self.model.buffers() if b.is_floating_point()]
        server = [value.detach().clone() for value in shared]
        total = [torch.zeros_like(value) for value in shared]
        loss_sum, seen = 0.0, 0
        for batches in cohort:
            _assign(shared, server)
            optimizer = torch.optim.SGD(
                parameters,
                rate,
                workload.momentum,
                weight_decay=workload.weight_decay,
                foreach=True,
            )
            for images, labels in batches:
                loss_sum += self._accumulate_gradient(images, labels) * len(labels)
                seen += len(labels)
                optimizer.step()
            for summed, value in zip(total, shared, strict=True):
                summed += value.detach()
        _assign(shared, [summed / len(cohort) for summed in total])
        self.rounds_done += 1
        seconds = time.perf_counter() - started
        return RoundResult(
            clients=clients, images=seen, seconds=seconds, train_loss=loss_sum / seen
        )

    def _accumulate_gradient(self, images: torch.Tensor, labels: torch.Tensor) -> float:
        self.model.zero_grad()
        mean = 0.0
        for x, y in zip(images.split(self.piece), labels.split(self.piece), strict=True):
            logits = self.forward(self._standardize(x))
            loss = nn.functional.cross_entropy(logits, y, reduction="sum") / len(labels)
            loss.backward()
            mean += loss.item()
        return mean

    def _standardize(self, images: torch.Tensor) -> torch.Tensor:
        x = (images.permute(0, 3, 1, 2) / 255 - self.mean) / self.deviation
        return x.contiguous(memory_format=self.layout)

    def _batches(self, holding: np.ndarray) -> Iterator[Tensors]:
        for _ in range(self.workload.epochs):
            order = torch.from_numpy(holding).long()[torch.randperm(len(holding))]
            for rows in order.split(self.workload.batch_size):
                yield _crop_and_flip(self.images[rows]), self.labels[rows]


def _tensors(batch: Batch) -> Tensors:
    return torch.from_numpy(batch[0]), torch.from_numpy(batch[1]).long()


def _crop_and_flip(images: torch.Tensor) -> torch.Tensor:
    count = len(images)
    rows, columns = torch.randint(9, (2, count, 1)) + torch.arange(32)
    columns = torch.where(torch.rand(count, 1) < 0.5, columns.flip(1), columns)
    padded = nn.functional.pad(images, (0, 0, 4, 4, 4, 4))
    return padded[torch.arange(count)[:, None, None], rows[:, :, None], columns[:, None, :]]


def _from_flax(weight: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(weight.transpose(3, 2, 0, 1) if weight.ndim == 4 else weight.T)


def _to_flax(weight: torch.Tensor) -> np.ndarray:
    return weight.numpy().transpose(2, 3, 1, 0) if weight.ndim == 4 else weight.numpy().T


@torch.no_grad()
def _assign(parameters: Iterable[torch.Tensor], values: Iterable[torch.Tensor]) -> None:
    for parameter, value in zip(parameters, values, strict=True):
        parameter.copy_(value)
