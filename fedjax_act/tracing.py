"""What a function does with its inputs, read from its trace without running it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import JaxprEqn, Literal

_CALLS = ("jit", "remat2", "checkpoint")
_ZERO_KEEPING = ("broadcast_in_dim", "convert_element_type", "mul")
# These pass their input's values on, though perhaps not all, or in another order.
_REARRANGING = {
    *("broadcast_in_dim", "clamp", "concatenate", "convert_element_type", "copy", "dynamic_slice"),
    *("gather", "max", "min", "pad", "reshape", "rev", "round", "slice", "split", "squeeze"),
    *("stop_gradient", "transpose"),
}


@dataclass(frozen=True, eq=False)
class Value:
    shape: tuple[int, ...]
    dtype: Any
    constant: Any = None  # the array, if it is a literal or the function closed over it
    is_literal: bool = False


class Operation(NamedTuple):
    name: str
    params: dict[str, Any]
    inputs: list[Value]
    outputs: list[Value]
    equation: JaxprEqn | None = None  # None if the operation was not traced, but made up


class Program(NamedTuple):
    """A jaxpr with its calls inlined. The inputs and outputs are the leaves of the function's."""

    inputs: list[Value]
    operations: list[Operation]
    outputs: list[Value]


def trace(function: Callable[..., Any], *arguments: Any) -> Program:
    jaxpr = jax.make_jaxpr(function)(*arguments)
    return flattened(jaxpr, lambda equation: equation.primitive.name in _CALLS)


def flattened(jaxpr: Any, inlines: Callable[[JaxprEqn], bool]) -> Program:
    """Returns the program of a closed jaxpr, with the calls that `inlines` picks inlined."""
    inputs = list(map(_new_value, jaxpr.jaxpr.invars))
    operations: list[Operation] = []
    outputs = _inline(jaxpr, inputs, operations, inlines)
    return Program(inputs, operations, outputs)


def zero_outputs(program: Program) -> list[bool]:
    """Returns, for each output, whether it is 0 whatever the inputs are."""
    zeros = set()

    def is_zero(value: Value) -> bool:
        return value in zeros or (value.is_literal and not np.any(value.constant))

    for name, _, inputs, outputs, _ in program.operations:
        if name in _ZERO_KEEPING and any(map(is_zero, inputs)):
            zeros.update(outputs)
    return list(map(is_zero, program.outputs))


def reads_as_indices(program: Program, given: Value) -> bool:
    """Returns whether an input's own values are cast to integers, or one-hot encoded."""
    copies = {given}
    for name, params, inputs, outputs, _ in program.operations:
        for copy in copies.intersection(inputs):
            casts = name == "convert_element_type" and params["new_dtype"].kind in "iu"
            encodes = name == "eq" and np.prod(outputs[0].shape) > np.prod(copy.shape)
            if casts or encodes:
                return True
            if name in _REARRANGING:
                copies.update(outputs)
    return False


def _inline(
    body: Any,
    arguments: Sequence[Value],
    operations: list[Operation],
    inlines: Callable[[JaxprEqn], bool],
) -> list[Value]:
    """Appends the operations of an open or a closed jaxpr, and returns its results."""
    jaxpr = getattr(body, "jaxpr", body)
    values = dict(zip(jaxpr.invars, arguments, strict=True))
    constants = zip(jaxpr.constvars, getattr(body, "consts", ()), strict=True)
    values |= {variable: _new_value(variable, constant) for variable, constant in constants}

    def read(atom: Any) -> Value:
        if isinstance(atom, Literal):
            return _new_value(atom, atom.val)
        return values[atom]

    for equation in jaxpr.eqns:
        inputs = list(map(read, equation.invars))
        if inlines(equation):
            outputs = _inline(equation.params["jaxpr"], inputs, operations, inlines)
        else:
            outputs = list(map(_new_value, equation.outvars))
            name = equation.primitive.name
            operations.append(Operation(name, equation.params, inputs, outputs, equation))
        values |= zip(equation.outvars, outputs, strict=True)
    return list(map(read, jaxpr.outvars))


def _new_value(atom: Any, constant: Any = None) -> Value:
    shape, dtype = getattr(atom.aval, "shape", ()), getattr(atom.aval, "dtype", None)
    return Value(shape, dtype, constant, is_literal=isinstance(atom, Literal))
