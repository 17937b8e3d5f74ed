"""The settings that follow the hardware. They change speed and memory, and results by rounding."""

import os
from dataclasses import dataclass

import jax

from fedjax_act.federated.mapping import choose_chunk
from fedjax_act.nn.cost import Cost
from fedjax_act.study.config import Config

# Layer outputs in a piece of a batch that stays in a CPU's cache: 4 of CIFAR's images in ConvNet4.
_CPU_PIECE_FEATURES = 1_600_000
_LARGEST_PIECE = 512  # Bounds the memory of a large batch on any device.
_ACCELERATOR_IMAGES = 1024  # in training at one time, over a chunk of clients


@dataclass(frozen=True, kw_only=True)
class Tuning:
    client_chunk: int
    micro_batch_size: int
    eval_batch_size: int


def tune(config: Config, cost: Cost) -> Tuning:
    piece = _LARGEST_PIECE
    if jax.default_backend() == "cpu":
        # Each piece also reads all weights and adds to their gradient, which must not dominate.
        features = max(_CPU_PIECE_FEATURES, 3 * cost.parameters)
        piece = min(max(1, features // cost.features), _LARGEST_PIECE)
    micro_batch = config.micro_batch_size or _micro_batch(config, piece)
    chunk = config.client_chunk or min(
        choose_chunk(None, config.cohort_size), max(1, _ACCELERATOR_IMAGES // micro_batch)
    )
    return Tuning(
        client_chunk=choose_chunk(chunk, config.cohort_size),
        micro_batch_size=micro_batch,
        eval_batch_size=config.eval_batch_size or piece,
    )


def _micro_batch(config: Config, piece: int) -> int:
    if config.norm == "bn":  # Its statistics are the whole batch's.
        return config.batch_size
    if config.uses_pn:  # Pieces cost it a second forward pass, so only memory justifies them.
        piece = _LARGEST_PIECE
    pieces = -(-config.batch_size // piece)
    return -(-config.batch_size // pieces)


def describe_device() -> dict[str, str]:
    device = jax.local_devices()[0]
    return {"platform": device.platform, "kind": device.device_kind}


def device_memory() -> int | None:
    """Bytes, where the system tells."""
    if statistics := jax.local_devices()[0].memory_stats():
        return statistics.get("bytes_limit")
    if hasattr(os, "sysconf"):
        return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return None
