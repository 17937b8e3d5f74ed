"""A scan whose steps only add to a sum, so that a CPU's cores can take one step each.

It is a JAX primitive. Where the cores cannot share it, as under `jvp`, in an export or on another
platform, it is `lax.scan`.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.core import ShapedArray, eval_jaxpr
from jax.extend.core import ClosedJaxpr, Primitive, jaxpr_as_fun
from jax.interpreters import ad, batching

from fedjax_act.data.batching import holds_tokens
from fedjax_act.lowered import lower_whole
from fedjax_act.nn.kernels.build import target, uses_kernels
from fedjax_act.nn.kernels.lowering import define_lowering
from fedjax_act.nn.kernels.scan_workers import ADDRESS, describe_worker, load_worker
from fedjax_act.trees import PyTree

Step: TypeAlias = Callable[[PyTree, jax.Array], tuple[PyTree, PyTree]]

_NO_STEP = np.int32(-1)  # as in shared_scan.h
_DEBUGGING = ("jax_disable_jit", "jax_debug_nans", "jax_debug_infs")  # These look inside a loop.
_LEAST_WORK = 2**26  # products. They take 5 to 20 ms, and starting the workers about 1 ms.
_USES_OF_AN_INPUT = 100  # A convolution has few weights, and multiplies each input by many.


def is_worth_sharing(variables: PyTree, data: PyTree, samples: int) -> bool:
    """Returns whether to share a scan in which a model meets so many samples of `data`.

    The number of cores has no say, because a plain scan may round differently.
    """
    if not all(isinstance(leaf, jax.Array | np.ndarray) for leaf in jax.tree.leaves(data)):
        return False
    weights = sum(np.size(leaf) for leaf in jax.tree.leaves(variables))
    inputs = sum(leaf.size // len(leaf) for leaf in jax.tree.leaves(data))
    if isinstance(data, dict) and holds_tokens(data.get("x")):
        weights *= data["x"].size // len(data["x"])  # Each of a text's tokens meets them.
    if samples * (weights + _USES_OF_AN_INPUT * inputs) < _LEAST_WORK:
        return False
    is_debugged = any(jax.config.values[name] for name in _DEBUGGING)
    return jax.device_count() == 1 and not is_debugged and uses_kernels()


def shared_scan(
    step: Step, sums: PyTree, sizes: jax.Array, skips_empty: bool = False
) -> tuple[PyTree, PyTree]:
    """Returns what `lax.scan(step, zeros, arange(len(sizes)))` does, but for rounding.

    Args:
        step: Takes the sums and a step's number. It returns the sums plus that step's terms, and
            the step's row of the stacked results. Terms and row must not depend on the sums.
        sums: Gives the sums' shapes and types.
        sizes: Each step's cost, as a whole number from 0. Steps begin, and their terms are added,
            from the largest to the smallest.
        skips_empty: Whether a step of size 0 gives only zeros, so that it need not run.
    """
    step = jax.jit(step)  # All that follows shares one trace.
    zeros = optax.tree.zeros_like(sums)
    traced, shapes = jax.make_jaxpr(step, return_shape=True)(zeros, _NO_STEP)
    if len(sizes) == 1 or not _workers_can_run(traced, zeros):
        return jax.lax.scan(step, zeros, jnp.arange(len(sizes), dtype=np.int32))
    # What `step` closes over becomes the operands.
    flat_step = partial(eval_jaxpr, traced.jaxpr)
    body = jax.make_jaxpr(flat_step)(traced.consts, *jax.tree.leaves(zeros), _NO_STEP)
    results = _scan.bind(
        sizes.astype(np.int32),
        *traced.consts,
        body=body,
        sums=len(jax.tree.leaves(zeros)),
        skips_empty=skips_empty,
    )
    return jax.tree.structure(shapes).unflatten(results)


def _workers_can_run(step: ClosedJaxpr, sums: PyTree) -> bool:
    types = [each.dtype for each in (*map(jax.typeof, step.consts), *step.out_avals)]
    numbers = [each for each in types if not jnp.issubdtype(each, jax.dtypes.prng_key)]
    return (
        not step.effects
        and jax.sharding.get_abstract_mesh().empty
        and all(leaf.dtype in (np.float32, np.float64) for leaf in jax.tree.leaves(sums))
        and all(jax.dtypes.itemsize_bits(each) >= 8 for each in numbers)  # XLA packs the others.
    )


def _step_of(body: ClosedJaxpr, sums: int, operands: Sequence[jax.Array]) -> tuple[Step, PyTree]:
    """Returns the step on flat lists, and the zeros that its sums start from."""

    def step(totals: Sequence[jax.Array], number: jax.Array) -> tuple[PyTree, PyTree]:
        results = jaxpr_as_fun(body)(*operands, *totals, number)
        return results[:sums], results[sums:]

    return step, [jnp.zeros(each.shape, each.dtype) for each in body.out_avals[:sums]]


def _types(sizes: Any, *_: Any, body: ClosedJaxpr, sums: int, **__: Any) -> list[Any]:
    rows = body.out_avals[sums:]
    stacks = [ShapedArray((*sizes.shape, *row.shape), row.dtype) for row in rows]
    return [*body.out_avals[:sums], *stacks]


def _in_turn(
    sizes: jax.Array, *operands: jax.Array, body: ClosedJaxpr, sums: int, **_: Any
) -> list[jax.Array]:
    numbers = jnp.arange(len(sizes), dtype=np.int32)
    return jax.tree.leaves(jax.lax.scan(*_step_of(body, sums, operands), numbers))


def _work(body: ClosedJaxpr, sums: int, address: jax.Array, *operands: jax.Array) -> jax.Array:
    """Takes one step after another, for as long as the scan at `address` gives any."""
    step, zeros = _step_of(body, sums, operands)
    number_type = jax.ShapeDtypeStruct((), np.int32)
    next_step = partial(jax.ffi.ffi_call(target("next_step"), number_type), address)

    def hand_in(number: jax.Array) -> Any:
        return next_step(number, *jax.tree.leaves(step(zeros, number)))

    return jax.lax.while_loop(lambda number: number != _NO_STEP, hand_in, next_step(_NO_STEP))


def _on_cores(
    sizes: jax.Array, *operands: jax.Array, body: ClosedJaxpr, sums: int, skips_empty: bool
) -> Sequence[jax.Array]:
    types = [jax.ShapeDtypeStruct(each.shape, each.dtype) for each in operands]
    work = jax.jit(partial(_work, body, sums), keep_unused=True)
    module = lower_whole(work.trace(ADDRESS, *types)).as_text()
    if "python_cpu_callback" in module:  # Text cannot hold the Python function.
        return _in_turn(sizes, *operands, body=body, sums=sums)
    stored = [_as_numbers(each) for each in operands]
    program = describe_worker(module, stored)
    load_worker(program)
    scan = jax.ffi.ffi_call(target("scan"), _types(sizes, body=body, sums=sums))
    return scan(sizes, *stored, program=program, sums=np.int64(sums), skips_empty=skips_empty)


def _as_numbers(array: jax.Array) -> jax.Array:
    is_key = jnp.issubdtype(array.dtype, jax.dtypes.prng_key)
    return jax.random.key_data(array) if is_key else array


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], **params: Any) -> tuple[Any, Any]:
    filled = [ad.instantiate_zeros(tangent) for tangent in tangents]
    return jax.jvp(partial(_in_turn, **params), list(primals), filled)


def _batch(
    arrays: Sequence[Any], axes: Sequence[Any], *, body: ClosedJaxpr, sums: int, skips_empty: bool
) -> tuple[Any, Any]:
    (sizes, *operands), (sizes_axis, *operand_axes) = arrays, axes
    count = next(x.shape[axis] for x, axis in zip(arrays, axes, strict=True) if axis is not None)
    if sizes_axis is not None:  # No member's sums may follow the sizes of the others.
        sizes = (sizes > 0).any(sizes_axis)

    def step(totals: PyTree, number: jax.Array) -> tuple[PyTree, PyTree]:
        def of_member(operands: Sequence[jax.Array], totals: PyTree) -> tuple[PyTree, PyTree]:
            return _step_of(body, sums, operands)[0](totals, number)

        return jax.vmap(of_member, (operand_axes, 0), axis_size=count)(operands, totals)

    shapes = [jax.ShapeDtypeStruct((count, *each.shape), each.dtype) for each in body.out_avals]
    totals, stacks = shared_scan(step, shapes[:sums], sizes, skips_empty)
    return [*totals, *stacks], [0] * len(totals) + [1] * len(stacks)


_scan = Primitive("shared_scan")
_scan.multiple_results = True
_scan.def_abstract_eval(_types)
define_lowering(_scan, _on_cores, _in_turn)
ad.primitive_jvps[_scan] = _jvp
batching.primitive_batchers[_scan] = _batch
