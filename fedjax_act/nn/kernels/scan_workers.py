"""Running a shared scan: one worker on each core, all inside one call of a compiled program.

XLA cannot run the steps of a loop side by side, but it can run one program many times at once.
So a scan carries the text of its workers' program, and these calls follow each other:

1. XLA calls `scan` in shared_scan.h, which calls `_start_workers`.
2. That compiles the program, if it is new, and has each of XLA's threads execute it.
3. The program loops: it takes a step from shared_scan.h, computes it, and hands it in.

The workers read the scan's operands where they are. They share one pool of threads, so a core
without a step of its own helps with the others' operations.
"""

import atexit
import ctypes
import functools
import json
import math
import os
import threading
from collections.abc import Callable, Generator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import loky
import numpy as np
from jax.core import ShapedArray
from jax.extend.mlir import ir
from jaxlib import xla_client

from fedjax_act.data.memory import host_memory
from fedjax_act.lowered import call_lowered
from fedjax_act.nn.kernels.build import library

ADDRESS = jax.ShapeDtypeStruct((ctypes.sizeof(ctypes.c_void_p),), np.uint8)  # of a scan in C++
CPU_COMPILER_OPTIONS: dict[str, Any] = {
    # Left to itself, XLA uses half of an AVX-512 register. Other processors ignore this.
    "xla_cpu_prefer_vector_width": 512,
    # Without this, each step copies the weights that it both reads and updates.
    "xla_cpu_copy_insertion_use_region_analysis": True,
}
_IS_OLDER_XLA = jax.__version_info__ < (0, 12, 1)
if _IS_OLDER_XLA:  # There, YNNPACK's sums depend on the number of threads.
    CPU_COMPILER_OPTIONS["xla_cpu_experimental_ynn_fusion_type"] = (
        "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT,LIBRARY_FUSION_TYPE_INDIVIDUAL_CONVOLUTION"
    )
CORES_VARIABLE = "PJRT_NPROC"  # XLA's own, for its number of threads

_MEMORY_SHARE = 0.4  # of the machine's, for all workers
_MOST_WORKERS = 32 if _IS_OLDER_XLA else math.inf  # Its device runs no more programs at once.
_KEPT_PROGRAMS = 32


class _Worker(NamedTuple):
    """The program that each worker executes, given a scan's address and its operands."""

    execute: jax.stages.Compiled
    operands: Sequence[jax.ShapeDtypeStruct]
    most_at_once: int


def describe_worker(module: str, operands: Sequence[Any]) -> bytes:
    """Returns what a scan carries, given its workers' StableHLO and its operands' types."""
    types = json.dumps([(operand.shape, operand.dtype.name) for operand in operands])
    return f"{types}\n{module}".encode()


def load_workers(lowered: jax.stages.Lowered) -> None:
    """Compiles the workers of a program's scans. One that another process lowered needs this."""

    def visit(operation: Any) -> Any:
        if operation.name == "stablehlo.custom_call":
            attributes = operation.attributes
            if attributes["call_target_name"].value.startswith("fedjax_act_scan"):
                load_worker(attributes["mhlo.backend_config"]["program"].value_bytes)
        return ir.WalkResult.ADVANCE

    module: Any = lowered.compiler_ir()
    module.operation.walk(visit)


@functools.lru_cache(_KEPT_PROGRAMS)
def load_worker(program: bytes) -> _Worker:
    """Compiles what `describe_worker` gave, or takes it from JAX's persistent cache."""
    types, _, module = program.partition(b"\n")
    operands = [jax.ShapeDtypeStruct(shape, jnp.dtype(name)) for shape, name in json.loads(types)]

    def worker(*arguments: jax.Array) -> list[jax.Array]:
        return call_lowered(module, arguments, [ShapedArray((), np.int32)])

    # The types are settled, and must not be narrowed.
    with jax.enable_x64(True), jax.default_device(_device()):
        compiled = jax.jit(worker).lower(ADDRESS, *operands).compile(CPU_COMPILER_OPTIONS)
    figures: Any = compiled.memory_analysis()
    fitting = _MEMORY_SHARE * (host_memory() or math.inf) / max(1, figures.temp_size_in_bytes)
    cores = int(os.environ.get(CORES_VARIABLE) or loky.cpu_count())  # It knows a container's limit.
    return _Worker(compiled, operands, max(1, int(min(cores, fitting, _MOST_WORKERS))))


@functools.cache
def _device() -> Any:
    """Returns the workers' device, and lets the C++ call Python from now on.

    JAX's own device runs one program after another, and is busy with the one that holds the scan.
    This one runs each on the thread that calls it, and `jax.devices` does not list it.
    """
    _connect(_start_workers)
    atexit.register(_disconnect)
    return xla_client.make_cpu_client(asynchronous=False, num_devices=1).devices()[0]


def _connect(start_workers: Callable[..., None] | None) -> None:
    library().fedjax_act_connect(start_workers, ctypes.c_void_p(threading.main_thread().ident))


def _disconnect() -> None:
    """Waits for the programs in flight. A call into Python while it exits would crash."""
    for array in jax.live_arrays():
        with suppress(jax.errors.JaxRuntimeError):
            array.block_until_ready()
    _connect(None)


@ctypes.CFUNCTYPE(
    None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64, ctypes.POINTER(ctypes.c_void_p)
)
def _start_workers(scan: int, program: int, length: int, addresses: Sequence[int]) -> None:
    @ctypes.CFUNCTYPE(None)
    def work() -> None:
        with _failing(scan):
            jax.block_until_ready(worker.execute(*arguments))

    with _failing(scan):
        worker = load_worker(ctypes.string_at(program, length))
        arrays = [_array_at(addresses[i], each) for i, each in enumerate(worker.operands)]
        address = np.array([scan], np.uintp).view(np.uint8)
        arguments = jax.device_put([address, *arrays], _device(), may_alias=True)
        library().fedjax_act_run(ctypes.c_void_p(scan), ctypes.c_int64(worker.most_at_once), work)


@contextmanager
def _failing(scan: int) -> Generator[None]:
    """Makes any exception the scan's error. In a callback, ctypes would only print it."""
    try:
        with jax.enable_x64(True), jax.transfer_guard("allow"):
            yield
    except BaseException as error:
        cause = f"{type(error).__name__}: {error}".encode(errors="replace")
        library().fedjax_act_fail(ctypes.c_void_p(scan), cause)


def _array_at(address: int, like: jax.ShapeDtypeStruct) -> np.ndarray:
    """Returns a view of XLA's memory."""
    if like.size == 0:
        return np.empty(like.shape, like.dtype)
    memory = (ctypes.c_char * (like.size * like.dtype.itemsize)).from_address(address)
    return np.frombuffer(memory, like.dtype).reshape(like.shape)
