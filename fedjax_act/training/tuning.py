"""The settings that follow the hardware. They change speed and memory, and results by rounding.

`tune` and `wanted_runs` say what would keep the device busy. Whether that fits is for the
compiled round's own memory figures to say, and `shrink` cuts it down until it does.
"""

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax

from fedjax_act.config.assembly import Parts
from fedjax_act.config.config import Config
from fedjax_act.config.trials import MethodTraits
from fedjax_act.data.batching import even_size
from fedjax_act.data.dataset import Dataset
from fedjax_act.data.memory import mapping_of
from fedjax_act.federated.mapping import choose_chunk
from fedjax_act.nn.cost import Cost
from fedjax_act.nn.kernels.scan_workers import CPU_COMPILER_OPTIONS
from fedjax_act.training.device import device_memory
from fedjax_act.training.measured import COMMAND_BUFFERS, measured_path, read_measured

# Layer outputs in a piece of a batch that stays in a CPU's cache: 16 CIFAR images in ConvNet4.
_CPU_PIECE_FEATURES = 6_400_000
_LARGEST_PIECE = 512  # Bounds the memory of a large batch on any device.
# Layer outputs in training at one time that keep an H100 busy: twice as many are no faster.
_ACCELERATOR_LOAD = 2**29
_MOST_ON_A_CPU = 8  # side by side, however small the model
_DATA_SHARE = 0.5  # of a device's memory, for all samples and clients' state
_LARGE_TABLES = 2**28  # bytes
_USABLE_MEMORY = 0.85  # The rest is for testing, cuDNN's workspace and gaps between buffers.


@dataclass(frozen=True, kw_only=True)
class Tuning:
    client_chunk: int
    micro_batch_size: int
    eval_batch_size: int
    convolution: str | None = None  # None: the platform's own
    command_buffers: str | None = None  # None: as XLA chooses
    measured: bool = False  # whether `fedjax-act bench` chose these
    host_feed: bool = False  # whether the device gets only each cohort's samples and state


def tune(parts: Parts, dataset: Dataset, cost: Cost, traits: MethodTraits, devices: int) -> Tuning:
    config = parts.config
    piece = _LARGEST_PIECE
    if jax.default_backend() == "cpu":
        # Each piece also reads all weights and adds to their gradient, which must not dominate.
        features = max(_CPU_PIECE_FEATURES, 3 * cost.parameters)
        piece = min(max(1, features // max(1, cost.features)), _LARGEST_PIECE)
    if config.micro_batch_size:
        micro_batch = config.micro_batch_size
    elif config.needs_whole_batch or parts.model.may_mix_samples or traits.whole_batch:
        micro_batch = config.batch_size
    elif config.uses_pn:  # Pieces cost it a second forward pass, so only memory justifies them.
        micro_batch = even_size(config.batch_size, _LARGEST_PIECE)
    else:
        micro_batch = even_size(config.batch_size, piece)
    measured = read_measured(config.precision)
    room = _room(measured and measured.chunk_load, micro_batch * cost.features)
    return Tuning(
        client_chunk=choose_chunk(config.client_chunk, config.cohort_size, room, devices),
        micro_batch_size=micro_batch,
        # A test keeps no layer's output, so a few more images fit.
        eval_batch_size=config.eval_batch_size or max(piece, min(4 * piece, 16)),
        convolution=measured and measured.convolution,
        command_buffers=measured and measured.command_buffers,
        measured=measured is not None,
        host_feed=_feeds_from_host(config, dataset, traits.client_bytes),
    )


def _feeds_from_host(config: Config, dataset: Dataset, client_bytes: int) -> bool:
    if config.feed != "auto":
        return config.feed == "host"
    arrays = jax.tree.leaves(dataset.splits)
    tables = config.clients * client_bytes
    # A round copies the whole tables, and three rounds' are alive at once. An accelerator does
    # that far faster than the host could send it a large share of the rows.
    cohorts = 2 if jax.default_backend() == "cpu" else 20
    mostly_idle = tables > _LARGE_TABLES and config.clients >= cohorts * config.cohort_size
    needed = sum(array.nbytes for array in arrays) + 3 * tables
    too_large = needed > _DATA_SHARE * (device_memory() or math.inf)
    return mostly_idle or too_large or any(mapping_of(array) is not None for array in arrays)


def describe_measured(tuning: Tuning) -> str:
    settings = [f"--client-chunk={tuning.client_chunk}"]
    if tuning.convolution:
        settings.append(f"convolution: {tuning.convolution}")
    if tuning.command_buffers:
        settings.append(f"command buffers: {tuning.command_buffers}")
    return f"Using what fedjax-act bench measured ({', '.join(settings)}), from {measured_path()}"


def load_of(cost: Cost, tuning: Tuning) -> int:
    """Returns how many layer outputs of one run are in training at one time."""
    return tuning.client_chunk * tuning.micro_batch_size * cost.features


def wanted_runs(config: Config, cost: Cost, tuning: Tuning) -> int:
    measured = read_measured(config.precision)
    return _room(measured and measured.runs_load, load_of(cost, tuning))


def _room(measured_load: int | None, each: int) -> int:
    if jax.default_backend() == "cpu":  # Unless measured, a second would overflow its cache.
        return min(max(1, (measured_load or 0) // max(1, each)), _MOST_ON_A_CPU)
    return max(1, (measured_load or _ACCELERATOR_LOAD) // max(1, each))


def compiler_options(tuning: Tuning | None = None) -> dict[str, Any]:
    if jax.default_backend() == "cpu":
        return dict(CPU_COMPILER_OPTIONS)
    if tuning is not None and tuning.command_buffers is not None:
        return {"xla_gpu_enable_command_buffer": COMMAND_BUFFERS[tuning.command_buffers]}
    return {}


class Fit(NamedTuple):
    """The shares of a round's runs, and of one run's chunk, for which there is room."""

    runs: float
    chunk: float


OUT_OF_MEMORY = Fit(0.5, 0.5)  # A failed allocation does not tell by how much.


def fit_of(compiled: Any, data_bytes: int, memory: int | None) -> Fit:
    figures = compiled.memory_analysis()
    if figures is None or memory is None:
        return Fit(1, 1)
    free = _USABLE_MEMORY * memory - data_bytes
    temporaries = max(1, figures.temp_size_in_bytes)
    # A round's start and end, and the state before those, which is kept until it is recorded.
    states = 3 * figures.output_size_in_bytes
    return Fit(runs=free / (states + temporaries), chunk=(free - states) / temporaries)


def shrink(
    config: Config, tuning: Tuning, devices: int, runs: int | None, fit: Fit
) -> tuple[Tuning, int | None] | None:
    """Returns fewer runs side by side, or else fewer clients, or None if neither can shrink.

    `runs` is None where the user has fixed them.
    """

    def fewer(count: int, share: float) -> int:
        return max(1, min(count - 1, math.floor(count * share)))

    if runs is not None and runs > 1:
        return tuning, even_size(runs, fewer(runs, fit.runs))
    if config.client_chunk is None and tuning.client_chunk > 1:
        room = fewer(tuning.client_chunk, fit.chunk)
        chunk = choose_chunk(None, config.cohort_size, room, devices)
        return replace(tuning, client_chunk=chunk), runs
    return None
