"""An NNX model as a Linen one, whose variables lie where those of its Linen twin would.

The model is made afresh for each call, and filled from the variables. So the core stays pure, and
all that reads Linen's variables or intercepts its layers also works on NNX.
"""

import contextvars
import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache, reduce
from typing import Any, TypeVar

import flax.linen as nn
import jax
from flax import nnx
from flax.core import Scope
from flax.traverse_util import flatten_dict

from fedjax_act.errors import InputError
from fedjax_act.nn.modes import accepted_by, mode_values
from fedjax_act.nn.moments import mask_by_value

_Model = TypeVar("_Model", bound=nnx.Module)
_Path = tuple[Any, ...]
_NORMS = nnx.BatchNorm | nnx.GroupNorm | nnx.InstanceNorm | nnx.LayerNorm | nnx.RMSNorm
_WATCHED = nnx.Conv | nnx.Linear | nnx.Dropout | nnx.bridge.ToNNX | _NORMS


class FromNNX(nn.Module):
    """Runs the NNX model that `make(rngs)` gives."""

    make: Callable[[nnx.Rngs], nnx.Module]

    @nn.compact
    def __call__(
        self, x: jax.Array, *, train: bool = False, mask: jax.Array | None = None
    ) -> jax.Array:
        return call_nnx(self, self.make, train, mask, (x,), {})


class Trace(nn.Module):
    """Hands an NNX layer's output on, so that Linen's interceptors see the layer and its input."""

    kind: str  # its class in `flax.nnx`
    is_linear: bool = False  # whether it is a convolution or a linear layer
    dropped: bool | None = None  # whether a dropout with a rate did drop

    def __call__(self, output: jax.Array, given: jax.Array) -> jax.Array:
        return output


def as_linen(model: Any) -> nn.Module:
    """Wraps an NNX model, which brings its own first weights. A Linen one passes as it is."""
    return FromNNX(lambda rngs: model) if isinstance(model, nnx.Module) else model


def with_variables(model: _Model, variables: Mapping[str, Any]) -> _Model:
    """Returns a copy of an NNX model that holds `variables`, such as a run's trained ones.

    Args:
        model: An NNX module.
        variables: As `initialize` gives them for that model.
    """
    model = nnx.clone(model)
    for collection, path, variable in _variables_of(model):
        stored = _by_text(variables.get(collection, {}))
        if path not in stored:
            raise InputError(f"variables has no {collection}/{'/'.join(path)}.")
        variable.set_value(nn.meta.unbox(stored[path][1]))
    return model


def call_nnx(
    carrier: nn.Module,
    make: Callable[[nnx.Rngs], nnx.Module],
    train: bool,
    mask: jax.Array | None,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Any:
    """Calls the model with the variables of the bound Linen module `carrier`, and updates those."""
    scope: Any = carrier.scope
    starting = carrier.is_initializing()
    held = carrier.variables
    # Each call has a copy, whose variables may change inside any JAX transformation.
    if starting:
        model: Any = nnx.clone(make(nnx.Rngs(carrier.make_rng("params"))))
        _store(scope, model, held)
    else:
        model = with_variables(make(nnx.Rngs(0)), held)
    key = carrier.make_rng("dropout") if carrier.has_rng("params") else jax.random.key(0)
    _set_mode(model, train, key)
    offered = accepted_by(model, train=train, mask=mask)
    if "rngs" in inspect.signature(model.__call__).parameters:
        offered["rngs"] = nnx.Rngs(key)
    given = inspect.signature(model.__call__).bind_partial(*args, **kwargs).arguments
    token = _CALL.set(_Call(scope, train, mask, _watch_layers(model)))
    try:
        output = model(*args, **kwargs, **{n: v for n, v in offered.items() if n not in given})
    finally:
        _CALL.reset(token)
    if not starting:
        _store(scope, model, held, but="params")
    return output


@dataclass(frozen=True)
class _Call:
    scope: Scope
    train: bool
    mask: jax.Array | None
    paths: dict[int, _Path]  # by a layer's id. NNX's transforms work on copies, which have none.


_CALL: contextvars.ContextVar[_Call] = contextvars.ContextVar("nnx_call")


def _variables_of(model: nnx.Module) -> Iterator[tuple[str, tuple[str, ...], nnx.Variable]]:
    for path, node in nnx.iter_graph(model):
        if isinstance(node, nnx.Variable) and not isinstance(node, nnx.RngState):
            kind = nnx.Param if isinstance(node, nnx.Param) else type(node)
            if node.get_value() is not None:
                name = nnx.variable_name_from_type(kind, allow_register=True)
                yield name, tuple(map(str, path)), node


def _by_text(collection: Mapping[Any, Any]) -> dict[tuple[str, ...], tuple[_Path, Any]]:
    """Returns each path and value by the path as text, since Flax's bridge numbers a list's."""
    flat = flatten_dict(dict(collection))
    return {tuple(map(str, path)): (path, value) for path, value in flat.items()}


def _at(scope: Any, path: _Path) -> Any:
    return reduce(lambda above, name: above.push(name, reuse=True), path, scope)


def _store(scope: Any, model: nnx.Module, held: Mapping[str, Any], but: str = "") -> None:
    stored = cache(lambda collection: _by_text(held.get(collection, {})))
    for collection, path, variable in _variables_of(model):
        if collection != but and scope.is_mutable_collection(collection):
            *above, name = stored(collection).get(path, [path])[0]
            _at(scope, tuple(above)).put_variable(collection, name, variable.get_value())


def _set_mode(model: nnx.Module, train: bool, key: jax.Array) -> None:
    if train:
        model.train()
    else:
        model.eval()
    for number, (_, node) in enumerate(nnx.iter_graph(model)):
        if isinstance(node, nnx.RngKey):
            node.set_value(jax.random.split(jax.random.fold_in(key, number), node.shape))
        elif isinstance(node, nnx.Module):
            switches = [name for name, value in vars(node).items() if isinstance(value, bool)]
            vars(node).update(mode_values(switches, train))


def _watch_layers(model: nnx.Module) -> dict[int, _Path]:
    paths = {}
    for path, layer in nnx.iter_graph(model):
        if isinstance(layer, _WATCHED):
            paths[id(layer)] = tuple(map(str, path))
            object.__setattr__(layer, "__class__", _watched(type(layer)))
    return paths


@cache
def _watched(kind: Any) -> type:
    """Returns a subclass whose calls go through `_call_layer`, since NNX has no interceptors."""

    def call(layer: Any, *args: Any, **kwargs: Any) -> Any:
        return _call_layer(kind, _CALL.get(), layer, args, kwargs)

    return type(kind)(kind.__name__, (kind,), {"__call__": call})


def _call_layer(kind: Any, now: _Call, layer: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    path = now.paths.get(id(layer))
    scope = None if path is None else _at(now.scope, path)
    if isinstance(layer, nnx.bridge.ToNNX):
        return _call_linen(layer, scope, now, args, kwargs)
    x = args[0] if args else next(iter(kwargs.values()))
    if kind.__call__ is nnx.BatchNorm.__call__:
        kwargs = {"mask": mask_by_value(now.mask, x)} | kwargs
    if kind.__call__ is nnx.Dropout.__call__ and scope is not None and scope.has_rng("params"):
        kwargs = kwargs | {"rngs": scope.make_rng(layer.rng_collection)}  # as its twin's
    output = kind.__call__(layer, *args, **kwargs)
    if scope is None:
        return output
    return Trace(
        kind=next(base.__name__ for base in kind.__mro__ if base.__module__.startswith("flax.")),
        is_linear=hasattr(layer, "kernel"),
        dropped=output is not x if getattr(layer, "rate", 0) else None,
        parent=scope.rewound(),
    )(output, x)


def _call_linen(layer: Any, scope: Any, now: _Call, args: Any, kwargs: dict[str, Any]) -> Any:
    """Calls a Linen layer, such as PN, with its variables in the carrier's scope."""
    if scope is None:
        raise InputError("a Linen layer inside one of NNX's transforms is not supported.")
    inner = layer.to_nnx__module
    kwargs = {name: value for name, value in kwargs.items() if name not in ("rngs", "mutable")}
    offered = accepted_by(inner, train=now.train, mask=now.mask)
    return inner.clone(parent=scope.rewound())(*args, **offered | kwargs)
