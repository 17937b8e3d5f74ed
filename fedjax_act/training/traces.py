"""A traced and lowered function as plain data, which another process can call.

`jax.export` would not do, because an exported program leaves out the CPU kernels.
"""

import io
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.core import ShapedArray

from fedjax_act.lowered import call_lowered, lower_whole
from fedjax_act.trees import PyTree


class Trace(NamedTuple):
    module: bytes  # StableHLO, from the leaves of the arguments to those of the results
    results: Any  # the structure of the results
    types: tuple[tuple[tuple[int, ...], str], ...]  # the shape and dtype of each of their leaves


def make_trace(function: Callable[..., PyTree], arguments: Sequence[PyTree]) -> Trace:
    """Traces a function that runs on one device, and never calls back into Python."""
    leaves, structure = jax.tree.flatten(arguments)

    def on_leaves(*leaves: jax.Array) -> PyTree:
        # Returning the arguments keeps the unused ones. `keep_unused` would keep all dead code too.
        return function(*structure.unflatten(leaves)), leaves

    lowered = lower_whole(jax.jit(on_leaves).trace(*leaves))
    module: Any = lowered.compiler_ir()
    module.operation.write_bytecode(bytecode := io.BytesIO())
    outputs, results = jax.tree.flatten(lowered.out_info[0])
    types = tuple((output.shape, str(output.dtype)) for output in outputs)
    return Trace(bytecode.getvalue(), results, types)


def call_trace(trace: Trace, *arguments: PyTree) -> PyTree:
    """Calls the function inside `jit`, on arguments like those that it was traced for."""
    leaves = jax.tree.leaves(arguments)
    dtypes = {str(leaf.dtype): leaf.dtype for leaf in leaves}  # NumPy does not know a key's.
    types = tuple(
        ShapedArray(shape, dtypes[name] if name in dtypes else jnp.dtype(name))
        for shape, name in trace.types
    )
    return trace.results.unflatten(call_lowered(trace.module, leaves, types))
