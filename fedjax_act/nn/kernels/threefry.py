"""The keys and bits of `jax.random`, exactly, from the compiled kernels.

On a CPU, JAX hashes in a loop of small steps, which is slow to compile and to run. To split a key,
to fold a number into it and to draw bits from it are all hashes of consecutive counters.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.extend.random import threefry2x32_p
from jax.interpreters import batching

from fedjax_act.nn.kernels.build import target
from fedjax_act.nn.kernels.lowering import define_lowering, type_like
from fedjax_act.tracing import Operation

RANDOM_OPERATIONS = ("random_bits", "random_fold_in", "random_split")
_GENERATOR = "threefry2x32"
_MOST_COUNTERS = 2**32


def can_hash(operation: Operation, key: jax.Array) -> bool:
    """Returns whether `hashed` can compute one of the `RANDOM_OPERATIONS` on this key."""
    params = operation.params
    return (
        jax.random.key_impl(key) == _GENERATOR
        and jax.config.jax_threefry_partitionable  # pyright: ignore[reportAttributeAccessIssue]
        and params.get("bit_width", 32) == 32
        and params.get("num_streams", 1) == 1
        and 0 < math.prod(operation.outputs[0].shape) < _MOST_COUNTERS
    )


def hashed(operation: Operation, key: jax.Array, data: Any = None) -> jax.Array:
    """Returns the result of one of the `RANDOM_OPERATIONS`. `data` is what is folded in."""
    shape = operation.outputs[0].shape
    words = jax.random.key_data(key)
    if operation.name == "random_fold_in":
        words = jnp.broadcast_to(words, (*shape, 2))
        starts, count = jnp.broadcast_to(jnp.asarray(data, np.uint32), shape), 1
    else:
        starts, count = jnp.zeros_like(words, shape=key.shape), math.prod(operation.params["shape"])
    if operation.name == "random_bits":
        return _hashes.bind(words, starts, count=count, as_keys=False).reshape(shape)
    new_words = _hashes.bind(words, starts, count=count, as_keys=True)
    return jax.random.wrap_key_data(new_words.reshape(*shape, 2), impl=_GENERATOR)


# From keys [..., 2] and first counters [...], it gives bits [..., count] or keys [..., count, 2].
_hashes = Primitive("compiled_threefry")


def _type(words: Any, starts: Any, *, count: int, as_keys: bool) -> Any:
    return type_like(words, (*starts.shape, count, 2) if as_keys else (*starts.shape, count))


def _on_cpu(words: jax.Array, starts: jax.Array, *, count: int, as_keys: bool) -> jax.Array:
    shape = _type(jax.typeof(words), starts, count=count, as_keys=as_keys).shape
    call = jax.ffi.ffi_call(target("threefry"), jax.ShapeDtypeStruct(shape, np.uint32))
    return call(words, starts, count=np.int64(count), as_keys=as_keys)


def _in_jax(words: jax.Array, starts: jax.Array, *, count: int, as_keys: bool) -> jax.Array:
    offsets = jax.lax.broadcasted_iota(np.uint32, (*starts.shape, count), starts.ndim)
    counters = starts[..., None] + offsets
    operands = jnp.broadcast_arrays(words[..., :1], words[..., 1:], np.uint32(0), counters)
    first, second = threefry2x32_p.bind(*operands)
    return jnp.stack([first, second], axis=-1) if as_keys else first ^ second


def _batch(operands: Sequence[Any], axes: Sequence[Any], **params: Any) -> tuple[jax.Array, int]:
    pairs = list(zip(operands, axes, strict=True))
    size = next(x.shape[axis] for x, axis in pairs if axis is not None)
    return _hashes.bind(*(batching.bdim_at_front(x, axis, size) for x, axis in pairs), **params), 0


_hashes.def_abstract_eval(_type)
define_lowering(_hashes, _on_cpu, _in_jax)
batching.primitive_batchers[_hashes] = _batch
