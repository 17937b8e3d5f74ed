"""Pytree operations that optax does not have."""

import math
import textwrap
from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from fedjax_act.errors import InputError

PyTree: TypeAlias = Any

_SMALL_LEAF = 16384  # values. Copying so few costs less than an operation of their own.
_FOLDS = 8


def take_rows(tree: PyTree, rows: ArrayLike) -> PyTree:
    """Returns these rows of each leaf. A leaf that is no array may have its own `take_rows`."""

    def take(leaf: Any) -> jax.Array:
        return leaf.take_rows(rows) if hasattr(leaf, "take_rows") else jnp.asarray(leaf)[rows]

    return jax.tree.map(take, tree)


def count_rows(name: str, tree: PyTree) -> int:
    """Returns the length of the first axis, which every leaf must share."""
    lengths = {np.shape(leaf)[:1] for leaf in jax.tree.leaves(tree)}
    if len(lengths) != 1 or lengths & {(), (0,)}:
        raise InputError(
            f"{name} must be arrays with the same number of rows, at least one. "
            f"Its shapes are {jax.tree.map(jnp.shape, tree)}."
        )
    return lengths.pop()[0]


def all_finite(tree: PyTree) -> jax.Array:
    """Returns whether every value is finite, in a form that XLA compiles quickly."""
    leaves = [jnp.ravel(leaf) for leaf in jax.tree.leaves(tree)]
    small = [leaf for leaf in leaves if leaf.size <= _SMALL_LEAF]
    arrays = [leaf for leaf in leaves if leaf.size > _SMALL_LEAF]
    if small:
        arrays.append(jnp.concatenate(small))
    failures = jnp.array([~jnp.isfinite(array).all() for array in arrays]).sum(dtype=jnp.float32)
    # XLA copies cheap operations into each reader, so every leaf that is selected by the result
    # would get all of this again. It does not copy a root.
    return jnp.sqrt(failures) == 0


def inner_product(first: PyTree, second: PyTree) -> jax.Array:
    """Does what `optax.tree.vdot` does for real numbers, and several times faster on a CPU."""

    def of_leaves(left: jax.Array, right: jax.Array) -> jax.Array:
        terms = left * right
        if terms.size > _SMALL_LEAF:
            # XLA stores all that a sum reads, but adds slices up as it computes them.
            terms = sum(jnp.split(terms, math.gcd(len(terms), _FOLDS)))
        return jnp.sum(terms)

    return jnp.asarray(sum(jax.tree.leaves(jax.tree.map(of_leaves, first, second))))


def leaf_paths(tree: PyTree) -> list[tuple[str, ...]]:
    """Returns each leaf's place, such as ("params", "head", "bias")."""
    paths = [path for path, _ in jax.tree.leaves_with_path(tree)]
    return [tuple(jax.tree_util.keystr((key,), simple=True) for key in path) for path in paths]


def select_leaves(tree: PyTree, wanted: Callable[[tuple[str, ...]], bool]) -> PyTree:
    """Returns `tree`, with None for each leaf whose path is not wanted."""
    leaves, structure = jax.tree.flatten(tree)
    pairs = zip(leaf_paths(tree), leaves, strict=True)
    return structure.unflatten(leaf if wanted(path) else None for path, leaf in pairs)


def filled_from(whole: PyTree, part: PyTree) -> PyTree:
    """Returns `part`, with the leaves of `whole` in the place of each None."""
    return jax.tree.map(lambda other, leaf: other if leaf is None else leaf, whole, part)


def count_bytes(tree: PyTree) -> int:
    return sum(
        math.prod(np.shape(leaf)) * jnp.result_type(leaf).itemsize for leaf in jax.tree.leaves(tree)
    )


def copied(value: ArrayLike) -> jax.Array:
    return jnp.array(value, jnp.result_type(value))


def check_like(name: str, given: PyTree, expected: PyTree) -> None:
    def outline(tree: PyTree) -> str:
        return textwrap.shorten(str(jax.tree.map(jnp.shape, tree)), 120)

    if jax.tree.structure(given) != jax.tree.structure(expected):
        raise InputError(f"{name} must be shaped like {outline(expected)}, not {outline(given)}.")
