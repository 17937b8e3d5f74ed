"""Folding a bias, a normalisation and an activation into the compiled layer that follows them.

Each of those steps returns an ordinary array, and notes here how it was made. A compiled layer
that is given such an array starts from its ingredients instead, and if nothing else reads the
array, XLA drops it. In turn the layer notes the moments of its output, for the next
normalisation. So models are written as usual, and any step that is unknown here just runs in JAX.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import get_opaque_trace_state

from fedjax_act.nn.activations import Activation
from fedjax_act.nn.kernels.build import uses_kernels
from fedjax_act.nn.kernels.primitive import FUSED_ACTIVATIONS, Operation, compiled_layer

Moments = tuple[jax.Array, jax.Array]  # the means of x and of its square, as [images, channels]


@dataclass(frozen=True)
class _Recipe:
    """An array as `activation(x * factor + offset + addend)`. `affine` is factor and offset."""

    x: jax.Array
    affine: tuple[Any, Any] | None = None
    addend: jax.Array | None = None
    activation: str = "linear"


@dataclass(frozen=True)
class _Note:
    array: jax.Array  # While it is held, no other array has its `id`.
    recipe: _Recipe
    moments: Moments | None = None


@dataclass
class _Ledger:
    trace: Any = field(default_factory=get_opaque_trace_state)
    notes: dict[int, _Note] = field(default_factory=dict)
    latest: jax.Array | None = None  # the last compiled layer's output


_ledger: ContextVar[_Ledger | None] = ContextVar("fusion", default=None)


@contextmanager
def fusing() -> Iterator[None]:
    """Takes notes while the block runs, which should be one call of a model."""
    token = _ledger.set(_Ledger())
    try:
        yield
    finally:
        _ledger.reset(token)


def can_compile(x: jax.Array | jax.ShapeDtypeStruct) -> bool:
    """Returns whether the compiled kernels are in use, and take these images."""
    known = all(isinstance(size, int) and size > 0 for size in x.shape)  # and not symbolic
    return x.ndim == 4 and known and x.dtype == jnp.float32 and uses_kernels()


def run_compiled(operation: Operation, x: jax.Array, kernel: jax.Array | None = None) -> jax.Array:
    recipe = _note_of(x).recipe
    inputs = {"x": recipe.x, "addend": recipe.addend, "kernel": kernel}
    if recipe.affine is not None:
        for name, values in zip(("factor", "offset"), recipe.affine, strict=True):
            inputs[name] = jnp.broadcast_to(values, (len(x), x.shape[-1]))[:, None, None]
    given = {name: array for name, array in inputs.items() if array is not None}
    y, *sums = compiled_layer(operation, recipe.activation, given)
    if ledger := _open_ledger():
        mean, square = (total.squeeze((1, 2)) / (y.shape[1] * y.shape[2]) for total in sums)
        ledger.notes[id(y)] = _Note(y, _Recipe(y), (mean, square))
        ledger.latest = y
    return y


def stored(x: jax.Array) -> jax.Array:
    """Computes `x` in one compiled pass, which pays where plain JAX reads it, as shortcuts do."""
    if _note_of(x).recipe.x is x:
        return x
    return run_compiled(Operation(name="identity", out=x.shape[1:], in_jax=jnp.asarray), x)


def known_moments(x: jax.Array) -> Moments | None:
    return _note_of(x).moments


def activate(act: Activation, x: jax.Array) -> jax.Array:
    y = act(x)
    for name, known in FUSED_ACTIVATIONS.items():
        if act is known and y is not x:
            _take_note(y, replace(_linear_recipe(x), activation=name))
    return y


def add(x: jax.Array, addend: jax.Array) -> jax.Array:
    y = x + addend
    recipe = _linear_recipe(x)
    if recipe.addend is None and (addend.shape, addend.dtype) == (x.shape, x.dtype):
        _take_note(y, replace(recipe, addend=addend))
    return y


def note_rescaled(y: jax.Array, x: jax.Array, factor: jax.Array, offset: jax.Array) -> None:
    """Notes that `y` is `x * factor + offset`, with those as [channels] or [images, channels]."""
    if _open_ledger() is None or not factor.dtype == offset.dtype == jnp.float32:
        return
    factor, offset = jnp.atleast_2d(factor, offset)
    recipe = _linear_recipe(x)
    moments = known_moments(x)
    if moments is not None:
        mean, square = moments
        scaled = mean * factor
        moments = scaled + offset, square * factor**2 + offset * (2 * scaled + offset)
    if recipe.addend is not None:
        recipe = _Recipe(x)
    if recipe.affine is not None:
        factor, offset = recipe.affine[0] * factor, recipe.affine[1] * factor + offset
    _take_note(y, replace(recipe, affine=(factor, offset)), moments)


def take_latest() -> jax.Array | None:
    """Returns the last compiled layer's output, once. Flax adds a bias to it out of our sight."""
    if (ledger := _open_ledger()) is None:
        return None
    latest, ledger.latest = ledger.latest, None
    return latest


def _open_ledger() -> _Ledger | None:
    # Arrays from inside a model's own `scan` or `remat` must not outlive it.
    ledger = _ledger.get()
    return ledger if ledger and ledger.trace == get_opaque_trace_state() else None


def _note_of(x: jax.Array) -> _Note:
    ledger = _open_ledger()
    if ledger and id(x) in ledger.notes:
        return ledger.notes[id(x)]
    return _Note(x, _Recipe(x))


def _linear_recipe(x: jax.Array) -> _Recipe:
    recipe = _note_of(x).recipe
    return recipe if recipe.activation == "linear" else _Recipe(x)


def _take_note(y: jax.Array, recipe: _Recipe, moments: Moments | None = None) -> None:
    ledger = _open_ledger()
    if ledger and can_compile(y):
        ledger.notes[id(y)] = _Note(y, recipe, moments)
