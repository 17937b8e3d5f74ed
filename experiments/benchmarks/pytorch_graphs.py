"""Replaying a whole training step as one CUDA graph, which spares the host its launches."""

from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

import torch

_WARM_UPS = 3  # ordinary steps before a capture, in which PyTorch compiles, tunes and allocates


class _Capture(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: list[torch.Tensor]
    loss: torch.Tensor


class Graphed:
    """A step that is captured once for each shape of batch. Its learning rate is then fixed."""

    def __init__(self, step: Callable[..., torch.Tensor]) -> None:
        self._step, self._stream = step, torch.cuda.Stream()
        self._calls: Counter[torch.Size] = Counter()
        self._captures: dict[torch.Size, _Capture] = {}

    def __call__(self, *batch: torch.Tensor) -> torch.Tensor:
        shape = batch[0].shape
        self._calls[shape] += 1
        if self._calls[shape] <= _WARM_UPS:
            return self._warm_up(*batch)
        if shape not in self._captures:
            self._captures[shape] = self._capture(*batch)
        graph, inputs, loss = self._captures[shape]
        for place, values in zip(inputs, batch, strict=True):
            place.copy_(values)
        graph.replay()
        return loss.clone()

    def _warm_up(self, *batch: torch.Tensor) -> torch.Tensor:
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            loss = self._step(*batch)
        torch.cuda.current_stream().wait_stream(self._stream)
        return loss

    def _capture(self, *batch: torch.Tensor) -> _Capture:
        graph, inputs = torch.cuda.CUDAGraph(), [values.clone() for values in batch]
        with torch.cuda.graph(graph, stream=self._stream):
            loss = self._step(*inputs)
        return _Capture(graph, inputs, loss)
