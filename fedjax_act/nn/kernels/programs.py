"""Tracing a function, and running it again one operation at a time, so that some can be replaced.

`tracing.py` holds the flat form of a program. This file adds what it takes to run one.
"""

from collections.abc import Callable, Collection, Iterable, Sequence
from functools import partial
from typing import Any, TypeAlias, TypeVar

import jax
from jax.core import Tracer, eval_jaxpr
from jax.extend import source_info_util
from jax.extend.core import Jaxpr, JaxprEqn, jaxprs_in_params

from fedjax_act.tracing import Operation, Program, Value, flattened

_Result = TypeVar("_Result")

# Gets a program without inputs, whose constants hold their arrays, and returns its outputs.
Interpreter: TypeAlias = Callable[[Program], list[Any]]


def reinterpreted(
    function: Callable[[], _Result], interpret: Interpreter, inlines: Callable[[JaxprEqn], bool]
) -> _Result:
    """Returns what `function` would, but has `interpret` compute it from its traced program.

    The calls of jitted functions that `inlines` picks are replaced by their operations.
    """
    returned = []

    def traced_leaves() -> list[Any]:
        leaves, structure = jax.tree.flatten(function())
        # What is not traced, such as a Python number, goes around the program as it is.
        others = {n: leaf for n, leaf in enumerate(leaves) if not isinstance(leaf, Tracer)}
        returned.append((structure, others))
        return [leaf for leaf in leaves if isinstance(leaf, Tracer)]

    def is_inlined(equation: JaxprEqn) -> bool:
        return is_plain_call(equation) and inlines(equation)

    computed = iter(interpret(flattened(jax.make_jaxpr(traced_leaves)(), is_inlined)))
    [(structure, others)] = returned
    numbers = range(structure.num_leaves)
    return structure.unflatten([others[n] if n in others else next(computed) for n in numbers])


def is_plain_call(equation: JaxprEqn) -> bool:
    """Returns whether this is the call of a jitted function that can be inlined."""
    # Constants stay inside their call, since the body of a loop may have none of its own.
    return equation.primitive.name == "jit" and not equation.params["jaxpr"].consts


def run(operation: Operation, arrays: Sequence[Any]) -> list[Any]:
    """Applies a traced operation, with the parameters that it has now, to these arrays."""
    equation = operation.equation
    assert equation is not None
    primitive, source = equation.primitive, equation.source_info
    names = source_info_util.current_name_stack() + source.name_stack
    with source_info_util.user_context(source.traceback, name_stack=names), equation.ctx.manager:
        results = primitive.bind(*arrays, **primitive.get_bind_params(operation.params))
    return results if primitive.multiple_results else [results]


def mentions(equation: JaxprEqn, names: Collection[str]) -> bool:
    """Returns whether a primitive of one of these names is anywhere in the equation's bodies."""
    inner = (each for body in jaxprs_in_params(equation.params) for each in body.eqns)
    return any(each.primitive.name in names or mentions(each, names) for each in inner)


def with_bodies(operation: Operation, rewrite: Callable[[Callable[[], Any]], Any]) -> Operation:
    """Returns a loop, a branch or a call whose bodies are computed by `rewrite(body)`."""

    def rewritten(parameter: Any) -> Any:
        if type(parameter) is tuple:  # as are the branches of a `cond`
            return tuple(map(rewritten, parameter))
        jaxpr = getattr(parameter, "jaxpr", parameter)
        if not isinstance(jaxpr, Jaxpr):
            return parameter
        body = partial(eval_jaxpr, jaxpr, getattr(parameter, "consts", ()))
        types = [variable.aval for variable in jaxpr.invars]
        closed = jax.make_jaxpr(lambda *arguments: rewrite(partial(body, *arguments)))(*types)
        return closed.jaxpr if parameter is jaxpr else closed

    return operation._replace(params={name: rewritten(p) for name, p in operation.params.items()})


def producers(operations: Iterable[Operation]) -> dict[Value, Operation]:
    """Returns the operation that computes each value. Constants and inputs have none."""
    return {output: operation for operation in operations for output in operation.outputs}


def pruned(program: Program) -> Program:
    """Returns the program without the operations that neither an output nor an effect needs."""
    needed = set(program.outputs)
    kept = []
    for operation in reversed(program.operations):
        has_effects = operation.equation is not None and bool(operation.equation.effects)
        if has_effects or not needed.isdisjoint(operation.outputs):
            needed.update(operation.inputs)
            kept.append(operation)
    return program._replace(operations=kept[::-1])
