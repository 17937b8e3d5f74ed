"""A model and its local training in plain PyTorch, which the peers built on it share."""

import copy
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pytorch_models
import torch
from pytorch_graphs import Graphed
from torch import nn
from workload import Batch, Federation, TorchSettings, Workload

Tensors = tuple[torch.Tensor, torch.Tensor]


class Trained(NamedTuple):
    loss_sum: float  # over the images
    images: int
    seconds: float  # of the bare steps


class Client:
    def __init__(self, workload: Workload, federation: Federation, settings: TorchSettings) -> None:
        self.workload, self.federation, self.settings = workload, federation, settings
        device = self.device = torch.device(workload.device)
        self.images, self.labels = tensors(federation.train, device)
        self.test_images, self.test_labels = tensors(federation.test, device)
        self.mean = torch.tensor(federation.mean, device=device).view(1, 3, 1, 1)
        self.deviation = torch.tensor(federation.deviation, device=device).view(1, 3, 1, 1)
        self.piece = settings.piece or workload.batch_size
        self.layout = torch.channels_last if settings.channels_last else torch.contiguous_format
        model = pytorch_models.build(workload.model, workload.act, workload.width)
        if federation.weights is not None:
            with torch.no_grad():
                for view, weight in zip(
                    pytorch_models.flax_views(model), federation.weights, strict=True
                ):
                    view.copy_(torch.from_numpy(weight).reshape(view.shape))
        self.model = model.to(device, memory_format=self.layout)
        self._training_loss = _compiled(self._mean_loss, settings.compiled)
        self._test_logits = _compiled(self.logits, settings.test_compiled)
        self._take_step = Graphed(self._step) if settings.graphs else self._step
        self._sgd = self.optimizer(self.model.parameters(), workload.lr)

    def shared(self) -> list[torch.Tensor]:
        """Returns what the server averages."""
        return _floats([*self.model.parameters(), *self.model.buffers()])

    def load(self, values: Sequence[torch.Tensor]) -> None:
        assign(self.shared(), values)

    def summed(self) -> list[torch.Tensor]:
        """Returns `shared` after training, summed over the clients that trained side by side."""
        return self.shared()

    def optimizer(self, parameters: Iterable[nn.Parameter], lr: float) -> torch.optim.SGD:
        momentum, decay = self.workload.momentum, self.workload.weight_decay
        kind = {"fused" if self.settings.fused_sgd else "foreach": True}
        return torch.optim.SGD(parameters, lr, momentum, weight_decay=decay, **kind)

    def epoch(self, holding: np.ndarray) -> Tensors:
        rows = torch.from_numpy(holding).long()[torch.randperm(len(holding))].to(self.device)
        images = self.images[rows]
        return _crop_and_flip(images) if self.workload.augment else images, self.labels[rows]

    def batches(self, holding: np.ndarray) -> Iterator[Tensors]:
        for _ in range(self.workload.epochs):
            parts = (part.split(self.workload.batch_size) for part in self.epoch(holding))
            yield from zip(*parts, strict=True)

    def standardize(self, images: torch.Tensor) -> torch.Tensor:
        x = (images.permute(0, 3, 1, 2) / 255 - self.mean) / self.deviation
        return x.contiguous(memory_format=self.layout)

    def logits(self, x: torch.Tensor) -> torch.Tensor:
        with self._in_precision():
            return self.model(x)

    def loss(self, images: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        return self._training_loss(self.standardize(images), labels)

    def train(
        self,
        *clients: Iterable[Tensors],
        lr: float,
        clock: Callable[[], float] = time.perf_counter,
    ) -> Trained:
        """Trains on one client's batches. They are all made ready before the clock starts."""
        batches = self._ready(*clients)
        self._sgd.param_groups[0]["lr"] = lr
        for state in self._sgd.state.values():
            state["momentum_buffer"].zero_()
        self._wait()
        started = clock()
        losses = [self._take_step(x, y) for x, y in batches]
        self._wait()
        seconds = clock() - started
        counts = [labels.numel() for _, labels in batches]
        return Trained(float(np.dot(torch.stack(losses).tolist(), counts)), sum(counts), seconds)

    @torch.inference_mode()
    def count_correct(self, share: int = 0, shares: int = 1) -> int:
        """Returns how many images of one share of the test set the model gets right."""
        images = self.test_images.tensor_split(shares)[share]
        self.model.eval()
        guesses = [
            self._test_logits(self.standardize(part)).argmax(1)
            for part in images.split(self.settings.test_batch_size)
        ]
        self.model.train()
        return int((torch.cat(guesses) == self.test_labels.tensor_split(shares)[share]).sum())

    def test_accuracy(self) -> float:
        return self.count_correct() / len(self.test_labels)

    def _ready(self, batches: Iterable[Tensors]) -> list[Tensors]:
        return [(self.standardize(images), labels) for images, labels in batches]

    def _mean_loss(self, x: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        return nn.functional.cross_entropy(self.logits(x).float(), labels)

    def _step(self, x: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        """Takes one step, and returns the batch's mean loss."""
        self._sgd.zero_grad()
        loss = self._accumulate_gradient(x, labels)
        self._sgd.step()
        return loss.detach()

    def _accumulate_gradient(self, x: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        if len(labels) <= self.piece:
            loss = self._training_loss(x, labels)
            loss.backward()
            return loss
        losses = []
        for x_piece, y_piece in zip(x.split(self.piece), labels.split(self.piece), strict=True):
            losses.append(self._training_loss(x_piece, y_piece) * (len(y_piece) / len(labels)))
            losses[-1].backward()
        return sum(losses)

    def _in_precision(self) -> torch.autocast:
        lowered = self.workload.precision == "bfloat16"
        # A CUDA graph cannot use the cache of rounded weights.
        return torch.autocast(self.device.type, torch.bfloat16, lowered, cache_enabled=False)

    def _wait(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize()


class StackedClients(Client):
    """Several clients of equal size that train side by side, under `torch.func.vmap`."""

    def __init__(self, workload: Workload, federation: Federation, settings: TorchSettings) -> None:
        super().__init__(workload, federation, settings)
        copies = [copy.deepcopy(self.model) for _ in range(settings.stacked)]
        parameters, buffers = torch.func.stack_module_state(copies)
        self._stacks = parameters | buffers
        self._sgd = self.optimizer(parameters.values(), workload.lr)

    def load(self, values: Sequence[torch.Tensor]) -> None:
        super().load(values)  # The single model is the one that is tested.
        assign(_floats(self._stacks.values()), values)

    def summed(self) -> list[torch.Tensor]:
        return [stack.sum(0) for stack in _floats(self._stacks.values())]

    def _ready(self, *clients: Iterable[Tensors]) -> list[Tensors]:
        steps = zip(*map(super()._ready, clients), strict=True)
        return [tuple(map(torch.stack, zip(*step, strict=True))) for step in steps]

    def _mean_loss(self, x: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        def logits(variables: dict[str, torch.Tensor], x: torch.Tensor) -> torch.Tensor:
            return torch.func.functional_call(self.model, variables, x)

        with self._in_precision():
            outputs = torch.func.vmap(logits, randomness="different")(self._stacks, x)
        return nn.functional.cross_entropy(outputs.flatten(0, 1).float(), labels.flatten())

    def _accumulate_gradient(self, x: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        loss = self._training_loss(x, labels)
        (loss * len(labels)).backward()  # Each client's gradient is that of its own mean.
        return loss


def tensors(batch: Batch, device: torch.device | str = "cpu") -> Tensors:
    return torch.from_numpy(batch[0]).to(device), torch.from_numpy(batch[1]).long().to(device)


@torch.no_grad()
def assign(parameters: Iterable[torch.Tensor], values: Iterable[torch.Tensor]) -> None:
    for parameter, value in zip(parameters, values, strict=True):
        parameter.copy_(value)


def _floats(values: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    return [value.detach() for value in values if value.is_floating_point()]


def _compiled(function: Callable[..., torch.Tensor], wanted: bool) -> Callable[..., torch.Tensor]:
    return torch.compile(function, dynamic=False) if wanted else function


def _crop_and_flip(images: torch.Tensor) -> torch.Tensor:
    count = len(images)
    with images.device:
        rows, columns = torch.randint(9, (2, count, 1)) + torch.arange(32)
        columns = torch.where(torch.rand(count, 1) < 0.5, columns.flip(1), columns)
        numbers = torch.arange(count)
    padded = nn.functional.pad(images, (0, 0, 4, 4, 4, 4))
    return padded[numbers[:, None, None], rows[:, :, None], columns[:, None, :]]
