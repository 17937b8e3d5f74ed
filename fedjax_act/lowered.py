"""Lowering a program to StableHLO that stands by itself, and calling that from inside `jit`."""

from collections.abc import Sequence
from typing import Any

import jax
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import func
from jax.interpreters import mlir


def lower_whole(
    traced: jax.stages.Traced, platforms: tuple[str, ...] | None = None
) -> jax.stages.Lowered:
    """Lowers a function with its constants inside. Newer JAX would make arguments of large ones."""
    parameters = mlir.LoweringParameters(hoist_constants_as_args=False)
    return traced.lower(lowering_platforms=platforms, _private_parameters=parameters)


def call_lowered(
    module: bytes, arguments: Sequence[jax.Array], types: Sequence[ShapedArray]
) -> list[jax.Array]:
    """Returns the first results of the module's main function, which have these `types`."""
    return _call.bind(*arguments, module=module, types=tuple(types))


def _lower(context: mlir.LoweringRuleContext, *operands: Any, module: bytes, types: Any) -> Any:
    outer, inner = context.module_context, ir.Module.parse(module)
    main: Any = ir.SymbolTable(inner.operation)["main"]
    returned = list(main.type.results)
    name = mlir.merge_mlir_modules(outer.module, "lowered", inner, outer.symbol_table)
    return list(func.CallOp(returned, name, list(operands)).results)[: len(types)]


_call = Primitive("call_lowered")
_call.multiple_results = True
_call.def_abstract_eval(lambda *_, module, types: types)
mlir.register_lowering(_call, _lower)
