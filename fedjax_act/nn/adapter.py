"""Calling anyone's model in the right mode, fast on a CPU, and with padding in no statistic."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, TypeAlias

import flax.linen as nn
import jax
from flax import nnx

from fedjax_act.nn.inputs import as_float
from fedjax_act.nn.kernels.fusion import accelerated, as_written
from fedjax_act.nn.modes import accepted_by, mode_fields
from fedjax_act.nn.moments import mask_by_value
from fedjax_act.nn.nnx import as_linen, call_nnx
from fedjax_act.nn.norms import BatchNorm
from fedjax_act.nn.population import PopulationNorm
from fedjax_act.nn.wrapper import Wrapper

Model: TypeAlias = nn.Module | nnx.Module


def apply(
    model: Model,
    variables: Any,
    images: jax.Array,
    *,
    train: bool = False,
    mask: jax.Array | None = None,
    **options: Any,
) -> Any:
    """Calls the model in training or test mode. `options` are those of Linen's `model.apply`."""
    model = _in_mode(as_linen(model), train)
    with _adapted(train, mask):
        arguments = accepted_by(model, train=train, mask=mask)
        return accelerated(model.apply)(variables, as_float(images), **options, **arguments)


def initialize(model: Model, key: jax.Array, images: Any) -> dict[str, Any]:
    """Returns a Linen or NNX model's first variables, as an algorithm's `init` takes them.

    Args:
        model: As for `classifier`. An NNX module gives the weights that it holds.
        key: Decides a Linen model's weights.
        images: A batch, of which only the shape matters.

    Returns:
        A dict of collections, such as "params" and "batch_stats", nested by the layers' names.
    """
    model = _in_mode(as_linen(model), False)
    with _adapted(False, None), as_written(True):  # Shapes are not worth a build.
        arguments = accepted_by(model, train=False, mask=None)
        return nn.meta.unbox(dict(model.init(key, as_float(images), **arguments)))


def _in_mode(model: nn.Module, train: bool) -> nn.Module:
    if isinstance(model, Wrapper):
        return model.clone(model=_in_mode(model.model, train))
    fields: dict[str, Any] = mode_fields(model, train)
    return model.clone(**fields) if fields else model


def around_layers(hook: Callable[..., Any]) -> AbstractContextManager[None]:
    """Returns a context in which each layer is called by `hook(layer, call, args, kwargs)`."""

    def intercept(call: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        if context.method_name != "__call__":
            return call(*args, **kwargs)
        return hook(context.module, call, args, kwargs)

    return nn.intercept_methods(intercept)


def _adapted(train: bool, mask: jax.Array | None) -> AbstractContextManager[None]:
    return around_layers(partial(_adapt, train, mask))


def _adapt(
    train: bool,
    mask: jax.Array | None,
    layer: nn.Module,
    call: Callable[..., Any],
    args: Any,
    kwargs: dict[str, Any],
) -> Any:
    """Calls one layer with the mode and the mask that its model left out."""
    if train and layer.scope and layer.has_rng("params"):  # Flax derives any stream from that one.
        object.__setattr__(layer, "has_rng", lambda name: True)
    if isinstance(layer, nnx.bridge.ToLinen) and not kwargs.get("nnx_method"):
        return call_nnx(layer, partial(_make_bridged, layer), train, mask, args, kwargs)
    elif isinstance(layer, nn.Dropout):
        kwargs = _unless_told(layer, "deterministic", not train, args, kwargs)
    elif isinstance(layer, nn.BatchNorm | BatchNorm | PopulationNorm):
        by_value = mask_by_value(mask, args[0] if args else kwargs["x"])
        if isinstance(layer, nn.BatchNorm):
            kwargs = _unless_told(layer, "use_running_average", not train, args, kwargs)
            mask = by_value
        elif by_value is None:  # The layer's rows are not the batch's samples.
            mask = None
        takes = accepted_by(layer, train=train, mask=mask)
        if "mask" in takes and kwargs.get("mask") is None:
            kwargs = kwargs | {"mask": mask}
        if "train" in takes and len(args) < 2:
            kwargs = {"train": train} | kwargs
    return call(*args, **kwargs)


def _unless_told(
    layer: nn.Module, name: str, value: bool, args: Any, kwargs: dict[str, Any]
) -> dict[str, Any]:
    """Adds the mode to the keywords of a layer whose mode is left open, as in `nn.Sequential`."""
    told = len(args) > 1 or kwargs.get(name) is not None or getattr(layer, name) is not None
    takes = name in accepted_by(layer, train=False, mask=None)
    return kwargs | {name: value} if takes and not told else kwargs


def _make_bridged(layer: nnx.bridge.ToLinen, rngs: nnx.Rngs) -> nnx.Module:
    if layer.skip_rng:
        return layer.nnx_class(*layer.args, **layer.kwargs)
    return layer.nnx_class(*layer.args, **layer.kwargs, rngs=rngs)
