"""Low-rank adaptation (Hu et al., 2022): a model that runs on frozen weights and small adapters."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, TypeAlias

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax.traverse_util import flatten_dict, unflatten_dict

from fedjax_act.errors import InputError
from fedjax_act.nn.adapter import around_layers
from fedjax_act.nn.modes import accepted_by
from fedjax_act.nn.wrapper import Wrapper
from fedjax_act.trees import PyTree

LORA_A, LORA_B = "lora_a", "lora_b"  # [inputs, rank] and [rank, outputs], in a layer's parameters
RESIDUAL = "lora_residual"  # the collection with FedEx-LoRA's "kernel" of each adapted layer
_Arrays: TypeAlias = dict[Any, Any]  # by path


class LoRA(Wrapper):
    """A wrapper whose variables are only the adapters and the layers that train whole.

    An adapted layer's kernel is `frozen + scale * A @ B`. `add_adapters` divides a model's
    variables into `frozen` and the wrapper's own. The frozen weights are then in no state, and
    all clients share them. Under `jit`, pass them as an argument, and make the wrapper inside.

    Attributes:
        model: The Linen or NNX model.
        frozen: Its frozen parameters, nested as in "params".
        scale: LoRA's alpha divided by its rank, by default 2.
    """

    frozen: PyTree
    scale: float = 2.0

    def __call__(
        self, samples: jax.Array, *, train: bool = False, mask: jax.Array | None = None
    ) -> jax.Array:
        """Returns the model's output. It gets `train` and `mask` if its `__call__` names them."""
        if self.is_initializing():
            raise InputError("initialise the model itself, and give the result to add_adapters.")
        own: _Arrays = flatten_dict(dict(self.variables["params"]))
        frozen = self._with_residuals(self.variables)
        merged = self._merged(frozen, own)

        def apply_apart(layer: nn.Module, call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
            """Spares a dense layer its merged kernel, which each client would copy and derive."""
            path = layer.path[len(self.path) :]
            is_adapted = type(layer) is nn.Dense and (*path, LORA_A) in own and len(args) == 1
            if not is_adapted or layer.variables["params"]["kernel"] is not merged[*path, "kernel"]:
                return call(*args, **kwargs)
            arrays = frozen[*path, "kernel"], own[*path, LORA_A], own[*path, LORA_B]
            return _adapted_dense(layer, args[0], *arrays, self.scale)

        arguments = accepted_by(self.model, train=train, mask=mask)
        whole = nn.map_variables(
            lambda model: model(samples, **arguments),
            "params",
            lambda _: {"params": unflatten_dict(merged)},
        )
        with around_layers(apply_apart):
            return whole(self.model)

    @nn.nowrap
    def merge(self, variables: Mapping[str, PyTree]) -> dict[str, PyTree]:
        """Returns the variables with which `model` alone computes what the wrapper does."""
        merged = self._merged(self._with_residuals(variables), flatten_dict(variables["params"]))
        others = {name: arrays for name, arrays in variables.items() if name != RESIDUAL}
        return others | {"params": unflatten_dict(merged)}

    @nn.nowrap
    def _with_residuals(self, variables: Mapping[str, PyTree]) -> _Arrays:
        return self._plus(flatten_dict(self.frozen), flatten_dict(variables.get(RESIDUAL, {})))

    @nn.nowrap
    def _merged(self, frozen: _Arrays, own: _Arrays) -> _Arrays:
        whole = {path: leaf for path, leaf in own.items() if path[-1] not in (LORA_A, LORA_B)}
        return self._plus(frozen, flatten_dict(products(unflatten_dict(own)))) | whole

    @nn.nowrap
    def _plus(self, kernels: _Arrays, changes: _Arrays) -> _Arrays:
        return kernels | {
            path: kernels[path] + self.scale * change.reshape(kernels[path].shape)
            for path, change in changes.items()
        }


def products(params: PyTree) -> PyTree:
    """Returns `A @ B` as the "kernel" of each layer that has adapters."""
    arrays: _Arrays = flatten_dict(params)
    layers = [path[:-1] for path in arrays if path[-1] == LORA_A]
    return unflatten_dict(
        {
            (*layer, "kernel"): jnp.dot(
                arrays[*layer, LORA_A], arrays[*layer, LORA_B], precision="highest"
            )
            for layer in layers
        }
    )


def _adapted_dense(
    layer: Any, x: jax.Array, kernel: jax.Array, a: jax.Array, b: jax.Array, scale: float
) -> jax.Array:
    bias = layer.variables["params"].get("bias")
    x, kernel, a, b, bias = layer.promote_dtype(x, kernel, a, b, bias, dtype=layer.dtype)
    dot = partial(jnp.dot, precision=layer.precision)
    y = dot(x, kernel) + dot(scale * dot(x, a), b)
    return y if bias is None else y + jnp.expand_dims(bias, range(y.ndim - 1))
