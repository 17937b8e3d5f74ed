"""Finding a model's features, which are the input of its last linear layer, in anyone's model."""

from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
from jax.extend.core import get_opaque_trace_state

from fedjax_act.nn.adapter import Model, apply, around_layers
from fedjax_act.nn.kernels.fusion import accelerated
from fedjax_act.nn.moments import widened
from fedjax_act.nn.nnx import Trace


def apply_with_features(
    model: Model, variables: Any, images: jax.Array, **options: Any
) -> tuple[Any, jax.Array | None]:
    """Returns what `apply` does, and the features as [samples, features].

    Where the layer sees several pixels or tokens of a sample, the features are their mean. They
    are None if no such layer gives the outputs, or if it runs inside a JAX transformation, which
    no value can leave.
    """

    @accelerated  # Inside it, the layers run in the trace that returns the features.
    def run() -> tuple[Any, jax.Array | None]:
        outermost, last = get_opaque_trace_state(), None

        def note(layer: nn.Module, call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
            nonlocal last
            output = call(*args, **kwargs)
            if is_linear(layer):
                given = args[-1] if isinstance(layer, Trace) else (*args, *kwargs.values())[0]
                last = (given, output) if get_opaque_trace_state() == outermost else None
            return output

        with around_layers(note):
            result = apply(model, variables, images, **options)
        outputs = result[0] if options.get("mutable") else result
        return result, None if last is None else _as_features(last[0], last[1], outputs)

    return run()


def is_linear(layer: nn.Module) -> bool:
    """Returns whether this is a convolution or a linear layer, of Linen or of NNX."""
    return isinstance(layer, nn.Conv | nn.Dense) or (isinstance(layer, Trace) and layer.is_linear)


def _as_features(given: jax.Array, made: jax.Array, outputs: Any) -> jax.Array | None:
    """Returns a layer's input as features, if what the layer made has the outputs' sizes."""
    if given.ndim < 2 or (len(given), made.shape[-1]) != getattr(outputs, "shape", None):
        return None
    given = widened(given)
    return given.mean(axis=range(1, given.ndim - 1)) if given.ndim > 2 else given
