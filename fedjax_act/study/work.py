"""How much work and memory a run means, counted from shapes alone."""

import math
from dataclasses import dataclass

from fedjax_act.errors import InputError
from fedjax_act.study.device import device_memory
from fedjax_act.study.experiment import Experiment


@dataclass(frozen=True, kw_only=True)
class Work:
    parameters: int
    training_images: int  # expected, since clients' sizes may differ
    test_images: int
    operations: int  # as if convolutions were direct; a backward pass counts as two forward
    least_bytes: int  # weights and their copies; images and activations come on top


def count_work(experiment: Experiment) -> Work:
    config, dataset, cost = experiment.config, experiment.dataset, experiment.cost
    visits = config.rounds * config.cohort_size * config.local_epochs
    training_images = round(visits * len(dataset.train["y"]) / config.clients)
    test_images = math.ceil(config.rounds / config.eval_every) * len(dataset.test["y"])
    # The server's weights and running sum; each training client's weights, gradient and momentum.
    copies = 2 + 3 * experiment.tuning.client_chunk
    if config.keep_momentum and config.momentum:
        copies += config.clients
    return Work(
        parameters=cost.parameters,
        training_images=training_images,
        test_images=test_images,
        operations=cost.operations * (3 * training_images + test_images),
        least_bytes=4 * copies * cost.parameters,
    )


def check_memory(work: Work) -> None:
    available = device_memory()
    if available is not None and work.least_bytes > available:
        raise InputError(
            f"The weights alone need {work.least_bytes / 1e9:,.1f} GB, and the device has "
            f"{available / 1e9:,.1f} GB. Lower --width or --client-chunk, or with "
            "--keep-momentum, --clients."
        )
