"""The settings that follow the hardware. They change speed and memory, and results by rounding."""

from dataclasses import dataclass

import jax
from jax.sharding import Mesh

from fedjax_act.data.batching import even_size
from fedjax_act.data.memory import host_memory
from fedjax_act.federated.mapping import choose_chunk
from fedjax_act.nn.cost import Cost
from fedjax_act.study.config import Config
from fedjax_act.study.user_code import is_reference

# Layer outputs in a piece of a batch that stays in a CPU's cache: 4 of CIFAR's images in ConvNet4.
_CPU_PIECE_FEATURES = 1_600_000
_LARGEST_PIECE = 512  # Bounds the memory of a large batch on any device.
# Layer outputs in training at one time, beyond which an accelerator is taken to be busy.
_ACCELERATOR_FEATURES = 2**30
# A training client's weights, gradient, momentum and their next values; and for each layer's
# output, that of its normalisation and activation, and a gradient.
_CLIENT_WEIGHT_COPIES, _FEATURE_COPIES = 6, 4


@dataclass(frozen=True, kw_only=True)
class Tuning:
    client_chunk: int
    micro_batch_size: int
    eval_batch_size: int


def tune(config: Config, cost: Cost, devices: int, data_bytes: int) -> Tuning:
    piece = _LARGEST_PIECE
    if jax.default_backend() == "cpu":
        # Each piece also reads all weights and adds to their gradient, which must not dominate.
        features = max(_CPU_PIECE_FEATURES, 3 * cost.parameters)
        piece = min(max(1, features // max(1, cost.features)), _LARGEST_PIECE)
    micro_batch = config.micro_batch_size or _micro_batch(config, piece)
    room = _room(config, cost, micro_batch, data_bytes)
    return Tuning(
        client_chunk=choose_chunk(config.client_chunk, config.cohort_size, room, devices),
        micro_batch_size=micro_batch,
        eval_batch_size=config.eval_batch_size or piece,
    )


def fitting_runs(config: Config, cost: Cost, tuning: Tuning, data_bytes: int) -> int:
    """As many as fill an accelerator side by side, and one on a CPU."""
    images = tuning.client_chunk * tuning.micro_batch_size
    copies = server_copies(config) + _CLIENT_WEIGHT_COPIES * tuning.client_chunk
    return _fitting(cost, images, copies, data_bytes)


def server_copies(config: Config) -> int:
    """Of the weights: before and after a round, the running sum, and the clients' tables."""
    tables = bool(config.keep_momentum and config.momentum) + (config.algorithm == "scaffold")
    return 3 + 2 * tables * config.clients


def _room(config: Config, cost: Cost, images: int, data_bytes: int) -> int:
    taken = data_bytes + 4 * server_copies(config) * cost.parameters
    return _fitting(cost, images, _CLIENT_WEIGHT_COPIES, taken)


def _fitting(cost: Cost, images: int, weight_copies: int, taken_bytes: int) -> int:
    """How many such loads to vmap. They get half of the free memory, since this is an estimate."""
    if jax.default_backend() == "cpu":  # A second would overflow its cache.
        return 1
    features = max(1, images * cost.features)
    most = _ACCELERATOR_FEATURES // features
    # Not what is free this moment: every process of a run must come to the same number.
    if (memory := device_memory()) is not None:
        load_bytes = 4 * (weight_copies * cost.parameters + _FEATURE_COPIES * features)
        most = min(most, (memory - taken_bytes) // (2 * load_bytes))
    return max(1, most)


def _micro_batch(config: Config, piece: int) -> int:
    # Nothing tells whether a user's model treats each image on its own.
    if config.needs_whole_batch or is_reference(config.model):
        return config.batch_size
    if config.uses_pn:  # Pieces cost it a second forward pass, so only memory justifies them.
        piece = _LARGEST_PIECE
    return even_size(config.batch_size, piece)


def compiler_options() -> dict[str, int]:
    """Left to itself, XLA uses half of an AVX-512 register. Other processors ignore this."""
    return {"xla_cpu_prefer_vector_width": 512} if jax.default_backend() == "cpu" else {}


def visible_mesh() -> Mesh | None:
    """All devices of all hosts, or None where there is only one."""
    return Mesh(jax.devices(), ("clients",)) if jax.device_count() > 1 else None


def describe_device() -> dict[str, str]:
    device = jax.local_devices()[0]
    return {"platform": device.platform, "kind": device.device_kind}


def device_memory() -> int | None:
    """Bytes, where the system tells."""
    if statistics := jax.local_devices()[0].memory_stats():
        return statistics.get("bytes_limit")
    return host_memory()
