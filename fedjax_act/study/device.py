"""The settings that follow the hardware. They change speed and memory, and results by rounding."""

import os
from collections.abc import Sequence
from dataclasses import dataclass

import jax

from fedjax_act.federated.mapping import choose_chunk
from fedjax_act.study.config import Config

# First-layer outputs in a piece of a batch that stays in a CPU's cache: 4 of CIFAR's at width 64.
_CPU_PIECE_FEATURES = 4 * 32 * 32 * 64
_ACCELERATOR_EVAL_BATCH = 500


@dataclass(frozen=True, kw_only=True)
class Tuning:
    client_chunk: int
    micro_batch_size: int
    eval_batch_size: int


def tune(config: Config, image_size: Sequence[int], width: int) -> Tuning:
    if jax.default_backend() == "cpu":
        eval_batch = max(1, _CPU_PIECE_FEATURES // (image_size[0] * image_size[1] * width))
        pieces = -(-config.batch_size // eval_batch)
        micro_batch = -(-config.batch_size // pieces)
    else:
        eval_batch, micro_batch = _ACCELERATOR_EVAL_BATCH, config.batch_size
    return Tuning(
        client_chunk=choose_chunk(config.client_chunk, config.cohort_size),
        micro_batch_size=config.micro_batch_size or micro_batch,
        eval_batch_size=config.eval_batch_size or eval_batch,
    )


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
