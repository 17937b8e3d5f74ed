"""Where a primitive runs in the compiled kernels, and where in plain JAX."""

from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import mlir


def define_lowering(
    primitive: Primitive, on_cpu: Callable[..., Any], in_jax: Callable[..., Any]
) -> None:
    """Has a CPU compute the primitive by `on_cpu`, and every other platform by `in_jax`."""

    def lower_for_cpu(context: mlir.LoweringRuleContext, *operands: Any, **params: Any) -> Any:
        # An exported function must run where these kernels are not.
        exported = context.module_context.lowering_parameters.for_export
        lower = mlir.lower_fun(in_jax if exported else on_cpu, primitive.multiple_results)
        return lower(context, *operands, **params)

    primitive.def_impl(on_cpu)
    mlir.register_lowering(primitive, mlir.lower_fun(in_jax, primitive.multiple_results))
    mlir.register_lowering(primitive, lower_for_cpu, platform="cpu")


def type_like(operand: Any, shape: tuple[int, ...]) -> Any:
    """Returns the type of a result that has this shape, and is otherwise like the operand."""
    whole = operand.sharding.update(spec=jax.sharding.PartitionSpec())
    return operand.update(shape=shape, sharding=whole, weak_type=False)
