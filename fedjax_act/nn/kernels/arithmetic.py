"""Moves a function's matrix products, sums and random numbers to the compiled kernels.

This is done after differentiation, so it finds a gradient's products however a model was written.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
from jax.extend.core import JaxprEqn

from fedjax_act.nn.kernels.build import uses_kernels
from fedjax_act.nn.kernels.contraction import contract
from fedjax_act.nn.kernels.products import PRODUCT, with_products
from fedjax_act.nn.kernels.programs import is_plain_call, mentions, reinterpreted, run, with_bodies
from fedjax_act.nn.kernels.scans import run_scan
from fedjax_act.nn.kernels.sums import is_many_short_sums, sum_as_product
from fedjax_act.nn.kernels.threefry import RANDOM_OPERATIONS, can_hash, hashed
from fedjax_act.tracing import Operation, Program, Value, flattened

_Result = TypeVar("_Result")

_REPLACED = {"dot_general", *RANDOM_OPERATIONS}
_WITH_BODIES = ("cond", "while", "remat2", "checkpoint")


def with_compiled_arithmetic(function: Callable[[], _Result]) -> _Result:
    """Returns `function()`, up to rounding. Where the kernels are not in use, it only calls it."""
    if jax.config.jax_disable_jit or not uses_kernels():  # pyright: ignore[reportAttributeAccessIssue]
        return function()
    return _rewritten(function)


def _rewritten(function: Callable[[], _Result]) -> _Result:
    return reinterpreted(function, lambda program: _evaluate(with_products(program), ()), _matters)


def _matters(equation: JaxprEqn) -> bool:
    return mentions(equation, _REPLACED)


def _is_call_that_matters(equation: JaxprEqn) -> bool:
    return is_plain_call(equation) and _matters(equation)


def _evaluate(program: Program, arguments: Sequence[Any]) -> list[Any]:
    arrays = dict(zip(program.inputs, arguments, strict=True))

    def read(value: Value) -> Any:
        return arrays.get(value, value.constant)

    for operation in program.operations:
        results = _apply(operation, list(map(read, operation.inputs)))
        arrays.update(zip(operation.outputs, results, strict=True))
    return list(map(read, program.outputs))


def _apply(operation: Operation, arrays: list[Any]) -> list[Any]:
    name, params, _, _, equation = operation
    if name == PRODUCT:
        return [contract(*arrays, **params)]
    assert equation is not None
    if name in RANDOM_OPERATIONS and can_hash(operation, arrays[0]):
        return [hashed(operation, *arrays)]
    if name == "reduce_sum" and is_many_short_sums(operation):
        return [sum_as_product(arrays[0], params["axes"])]
    if name == "scan" and _matters(equation):
        body = with_products(flattened(params["jaxpr"], _is_call_that_matters))
        return run_scan(operation, body, arrays, _evaluate)
    if name in _WITH_BODIES and _matters(equation):
        operation = with_bodies(operation, _rewritten)
    return run(operation, arrays)
