"""Pytree operations that optax does not have."""

from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from fedjax_act.errors import InputError

PyTree: TypeAlias = Any


def take_rows(tree: PyTree, rows: ArrayLike) -> PyTree:
    return jax.tree.map(lambda leaf: jnp.asarray(leaf)[rows], tree)


def count_rows(name: str, tree: PyTree) -> int:
    """The length of the first axis, which every leaf must share."""
    lengths = {jnp.shape(leaf)[:1] for leaf in jax.tree.leaves(tree)}
    if len(lengths) != 1 or lengths & {(), (0,)}:
        raise InputError(
            f"{name} must be arrays with the same number of rows, at least one. "
            f"Its shapes are {jax.tree.map(jnp.shape, tree)}."
        )
    return lengths.pop()[0]


def all_finite(tree: PyTree) -> jax.Array:
    return jnp.array([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(tree)]).all()
