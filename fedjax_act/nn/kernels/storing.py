"""Makes XLA compute an array once, and keep it.

On a CPU, XLA fuses cheap steps into whatever reads their result, even where each entry is read many
times or at great cost. It drops `lax.optimization_barrier` before it decides that. It cannot look
into a call of the compiled kernels, though.
"""

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching

from fedjax_act.nn.kernels.build import target, uses_kernels
from fedjax_act.nn.kernels.lowering import define_lowering
from fedjax_act.trees import PyTree


def stored(arrays: PyTree) -> PyTree:
    """Returns the same arrays. Where the kernels are in use, no step is fused across this one."""
    return jax.tree.map(copy_in_kernel, arrays) if uses_kernels() else arrays


def copy_in_kernel(x: jax.Array) -> jax.Array:
    is_numeric = isinstance(x, jax.Array) and jnp.issubdtype(x.dtype, jnp.number)
    return _copy.bind(x) if is_numeric and x.size else x


def _on_cpu(x: jax.Array) -> jax.Array:
    return jax.ffi.ffi_call(target("copy"), jax.ShapeDtypeStruct(x.shape, x.dtype))(x)


_copy = Primitive("compiled_copy")
_copy.def_abstract_eval(lambda x: x)
define_lowering(_copy, _on_cpu, lambda x: x)
ad.deflinear2(_copy, lambda cotangent, _: [cotangent])
batching.defvectorized(_copy)
