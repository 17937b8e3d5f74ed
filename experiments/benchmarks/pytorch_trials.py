"""Short trials of PyTorch's settings, in a process of their own."""

import math
import time
from collections.abc import Callable

import peer_pytorch
from workload import TorchSettings

_PASS_SECONDS = 0.25
_PASSES = 3


class Side(peer_pytorch.Side):
    """Each trial returns the images a second of its best pass."""

    def try_training(self, settings: TorchSettings) -> float:
        self.configure(settings)
        self.own.clock = _clock(settings)
        # Only full batches, so that there is one shape to compile. The epochs repeat them.
        batch_size, holding = self.workload.batch_size, self.federation.holdings[0]

        def train(steps: int) -> peer_pytorch.RoundResult:
            return self.train_on([holding[: steps * batch_size]] * settings.processes)

        train(1)
        steps = min(math.ceil(_PASS_SECONDS / train(1).step_seconds), len(holding) // batch_size)
        return max(train(steps).speed for _ in range(_PASSES))

    def try_testing(self, settings: TorchSettings) -> float:
        self.configure(settings)
        clock, speeds = _clock(settings), []
        for _ in range(_PASSES):
            started = clock()
            self.test_accuracy()
            speeds.append(len(self.federation.test[1]) / (clock() - started))
        return max(speeds)


def _clock(settings: TorchSettings) -> Callable[[], float]:
    """Returns the processor's time for one thread, since other programs disturb that little."""
    return time.process_time if settings.processes == settings.threads == 1 else time.perf_counter
