"""How much work and memory a run means, counted from shapes alone."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import flax.linen as nn
import jax

from fedjax_act.errors import InputError
from fedjax_act.study.device import device_memory
from fedjax_act.study.experiment import Experiment
from fedjax_act.trees import PyTree


@dataclass(frozen=True, kw_only=True)
class Work:
    parameters: int
    training_images: int  # expected, since clients' sizes may differ
    test_images: int
    operations: int  # as if convolutions were direct; a backward pass counts as two forward
    least_bytes: int  # weights and their copies; images and activations come on top


def count_work(experiment: Experiment) -> Work:
    config, dataset = experiment.config, experiment.dataset
    state, forward = _trace(experiment)
    visits = config.rounds * config.cohort_size * config.local_epochs
    training_images = round(visits * len(dataset.train["y"]) / config.clients)
    test_images = math.ceil(config.rounds / config.eval_every) * len(dataset.test["y"])
    # The server's weights and running sum; each training client's weights, gradient and momentum.
    copies = 2 + 3 * experiment.tuning.client_chunk
    return Work(
        parameters=sum(leaf.size for leaf in jax.tree.leaves(state.variables["params"])),
        training_images=training_images,
        test_images=test_images,
        operations=forward * (3 * training_images + test_images),
        least_bytes=copies * _bytes(state.variables) + _bytes(state.clients),
    )


def check_memory(work: Work) -> None:
    available = device_memory()
    if available is not None and work.least_bytes > available:
        raise InputError(
            f"The weights alone need {work.least_bytes / 1e9:,.1f} GB, and the device has "
            f"{available / 1e9:,.1f} GB. Lower --width or --client-chunk, or with "
            "--keep-momentum, --clients."
        )


def _trace(experiment: Experiment) -> tuple[Any, int]:
    """The shapes of the state, and the operations of one image's forward pass."""
    operations = []

    def count(call: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        output = call(*args, **kwargs)
        layer = context.module
        if context.method_name == "__call__" and isinstance(layer, nn.Conv | nn.Dense):
            kernel = layer.get_variable("params", "kernel")
            operations.append(2 * output.size * math.prod(kernel.shape[:-1]))
        return output

    with nn.intercept_methods(count):
        # A new function each time: a cached trace would call no layer.
        state = jax.eval_shape(lambda: experiment.initial_state(jax.random.key(0)))
    return state, sum(operations)


def _bytes(tree: PyTree) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))
