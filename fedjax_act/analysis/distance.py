"""How far models' weights are from one another."""

from typing import Any

import jax
import jax.numpy as jnp

from fedjax_act.trees import PyTree, count_rows


def weight_distances(params: PyTree) -> dict[str, jax.Array]:
    """For each layer, the L2 distance of every pair of stacked `params`: [models, models].

    A layer is the arrays that share a parent, such as a kernel and its bias.
    """
    count = count_rows("params", params)
    squares: dict[str, jax.Array] = {}
    for path, leaf in jax.tree.leaves_with_path(params):
        rows = jnp.asarray(leaf).reshape(count, -1)
        name = jax.tree_util.keystr(layer_of(path), simple=True, separator="/")
        square = jax.lax.map(lambda row, rows=rows: ((rows - row[None]) ** 2).sum(1), rows)
        squares[name] = squares.get(name, 0) + square
    return jax.tree.map(jnp.sqrt, squares)


def layer_of(path: tuple[Any, ...]) -> tuple[Any, ...]:
    """An array at the top is a layer of its own."""
    return path[:-1] or path
