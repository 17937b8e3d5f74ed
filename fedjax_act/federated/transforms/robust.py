"""Aggregators that a minority of uploads cannot carry away. Each client has one vote."""

import math
from collections.abc import Callable, Iterator
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from fedjax_act.errors import InputError, check_number, check_whole
from fedjax_act.federated.transforms.transform import (
    Aggregator,
    Context,
    Stack,
    check_kind,
    folded,
)
from fedjax_act.keys import per_position
from fedjax_act.trees import PyTree

_MOST_UNROLLED = (
    24  # rows. Unrolled, a sort is four times as fast, but a longer one compiles slowly.
)
_BLOCK = 2**17  # values that stay in a CPU's cache


def median() -> Aggregator:
    """Makes the median of each value (Yin et al., 2018). Two in the middle are averaged."""
    return _stateless(_median)


def trimmed_mean(attackers: int) -> Aggregator:
    """Makes each value's mean without its `attackers` least and greatest (Yin et al., 2018).

    It needs `2 * attackers + 1` rows. In a round with fewer votes, it is the median.
    """
    check_whole("attackers", attackers, least=0)

    def combine(stack: Stack) -> jax.Array:
        _check_rows("The trimmed mean", stack, attackers, 2 * attackers + 1)
        return _trimmed(stack, attackers)

    return _stateless(combine)


def krum(attackers: int) -> Aggregator:
    """Makes Krum (Blanchard et al., 2017), which takes the one upload nearest to its neighbours.

    Of n uploads, each is scored by its squared distances to the `n - attackers - 2` nearest
    others. It needs `2 * attackers + 3` rows. In a round with fewer votes, at least one counts.
    """
    check_whole("attackers", attackers, least=0)
    return _stateless(lambda stack: _krum(stack, attackers, 1))


def multi_krum(attackers: int) -> Aggregator:
    """Makes Multi-Krum: the mean of all uploads but the `attackers` that `krum` scores worst."""
    check_whole("attackers", attackers, least=0)
    return _stateless(lambda stack: _krum(stack, attackers, stack.votes.sum() - attackers))


def geometric_median(iterations: int = 8) -> Aggregator:
    """Makes the point with the least sum of distances to the uploads (Pillutla et al., 2022).

    Args:
        iterations: The steps of Weiszfeld's algorithm, which starts from the median of each value.
    """
    check_whole("iterations", iterations)

    def combine(stack: Stack) -> jax.Array:
        def improve(_: jax.Array, centre: jax.Array) -> jax.Array:
            distances = _distances(stack, centre)
            smoothing = jnp.maximum(1e-6 * _middle(distances, stack.votes), 1e-20)
            weights = 1 / jnp.maximum(distances, smoothing)
            return mean_of(stack.rows, jnp.where(stack.votes, weights, 0))

        return jax.lax.fori_loop(0, iterations, improve, _median(stack))

    return _stateless(combine)


def centered_clip(radius: ArrayLike | None = None) -> Aggregator:
    """Makes centred clipping (Karimireddy et al., 2021): `c + mean(clip(upload - c, radius))`.

    The centre c is the last round's result, and at first the median of each value.

    Args:
        radius: The L2 norm to clip to. By default it is each round's median distance of an upload
            from the centre.
    """
    if radius is not None:
        check_number("radius", radius, "above 0", lambda value: value > 0)

    def update(stack: Stack, state: PyTree, context: Context) -> tuple[jax.Array, PyTree]:
        centre = jax.lax.cond(state["started"], lambda: state["centre"], partial(_median, stack))
        distances = _distances(stack, centre)
        limit = _middle(distances, stack.votes) if radius is None else radius
        shares = jnp.where(distances > limit, limit / distances, 1) * jnp.isfinite(distances)
        weights = shares * stack.votes / jnp.maximum(stack.votes.sum(), 1)
        centre = (1 - weights.sum()) * centre + row_sum(stack.rows, weights)
        return centre, {"centre": centre, "started": state["started"] | stack.votes.any()}

    return Aggregator(lambda row: {"centre": row, "started": jnp.zeros((), bool)}, update)


def bucketed(aggregator: Aggregator, size: int) -> Aggregator:
    """Gives `aggregator` the means of random groups of uploads (Karimireddy et al., 2022).

    Groups are more alike than clients with different data are. They are drawn in each round from
    the uploads that vote, and the last may be short.

    Args:
        aggregator: What combines the groups' means, such as `median()`.
        size: The uploads in a group.
    """
    check_kind("aggregator", aggregator, Aggregator)
    check_whole("size", size)

    def update(stack: Stack, state: PyTree, context: Context) -> tuple[jax.Array, PyTree]:
        count = len(stack.votes)
        buckets = math.ceil(count / size)
        lots = jax.vmap(jax.random.bits)(per_position(folded(context, 0).key, count))
        order = jnp.lexsort((lots, ~stack.votes))
        members = jnp.resize(order, (buckets, min(size, count)))
        real = jnp.arange(members.size).reshape(members.shape) < stack.votes.sum()
        rows = jax.vmap(lambda own, votes: mean_of(stack.rows[own], votes))(members, real)
        groups = Stack(rows=rows, votes=real.any(1), clients=jnp.full(buckets, -1))
        return aggregator.update(groups, state, folded(context, 1))

    return Aggregator(aggregator.init, update)


def row_sum(rows: jax.Array, weights: jax.Array) -> jax.Array:
    return jnp.matmul(weights.astype(rows.dtype), rows, precision="highest")


def mean_of(rows: jax.Array, weights: jax.Array) -> jax.Array:
    """Returns the weighted mean of the rows, or 0 if none has any weight."""
    return row_sum(rows, weights / jnp.where(weights.sum() > 0, weights.sum(), 1))


def _stateless(combine: Callable[[Stack], jax.Array]) -> Aggregator:
    return Aggregator(lambda row: None, lambda stack, state, context: (combine(stack), None))


def _check_rows(name: str, stack: Stack, attackers: int, needed: int) -> None:
    if len(stack.votes) < needed:
        noun = "attacker" if attackers == 1 else "attackers"
        raise InputError(
            f"{name} needs {needed} uploads or buckets to withstand {attackers} {noun}, and a "
            f"round has {len(stack.votes)}. Draw more clients, expect fewer attackers, or use "
            "smaller buckets."
        )


def _distances(stack: Stack, centre: jax.Array) -> jax.Array:
    return jnp.sqrt(((stack.rows - centre[None]) ** 2).sum(1))


def _middle(values: jax.Array, votes: jax.Array) -> jax.Array:
    """Returns the median of the values that vote. Of two in the middle, it takes the lower."""
    return jnp.sort(jnp.where(votes, values, jnp.inf))[jnp.maximum(votes.sum() - 1, 0) // 2]


def _median(stack: Stack) -> jax.Array:
    return _trimmed(stack, len(stack.votes))


def _trimmed(stack: Stack, cut: int) -> jax.Array:
    count = stack.votes.sum()
    ranks = jnp.arange(len(stack.votes))
    first = jnp.minimum(cut, jnp.maximum(count - 1, 0) // 2)
    weights = ((first <= ranks) & (ranks < count - first)) / jnp.maximum(count - 2 * first, 1)

    def of_columns(block: jax.Array) -> jax.Array:
        last = jnp.finfo(block.dtype).max  # Rows without a vote sort last, and get no weight.
        if len(block) > _MOST_UNROLLED:
            return row_sum(_sorted_columns(jnp.where(stack.votes[:, None], block, last)), weights)
        rows = [jnp.where(stack.votes[n], block[n], last) for n in range(len(block))]
        for low, high in _comparisons(len(rows)):
            pair = rows[low], rows[high]
            rows[low], rows[high] = jnp.minimum(*pair), jnp.maximum(*pair)
        return sum((weights[n] * row for n, row in enumerate(rows)), jnp.zeros_like(rows[0]))

    def put(result: jax.Array, block: jax.Array, start: jax.Array, _: jax.Array) -> jax.Array:
        return jax.lax.dynamic_update_slice_in_dim(result, of_columns(block), start, 0)

    return _over_blocks(put, jnp.zeros_like(stack.rows[0]), stack.rows)


def _sorted_columns(block: jax.Array) -> jax.Array:
    """Sorts by comparing whole rows, which on a CPU is over ten times as fast as XLA's sort."""
    places = np.arange(len(block))

    def exchange(rows: jax.Array, partners: jax.Array) -> tuple[jax.Array, None]:
        pairs = rows, rows.at[partners].get(mode="promise_in_bounds")
        is_low = (places < partners)[:, None]
        return jnp.where(is_low, jnp.minimum(*pairs), jnp.maximum(*pairs)), None

    passes = np.array(list(_passes(len(block))))
    return jax.lax.scan(exchange, block, jnp.asarray(passes))[0]


def _comparisons(count: int) -> Iterator[tuple[int, int]]:
    """Yields each pair of rows that the passes compare, in their order."""
    for partners in _passes(count):
        yield from ((low, high) for low, high in enumerate(partners.tolist()) if low < high)


def _passes(count: int) -> Iterator[np.ndarray]:
    """Yields each row's partner in each pass of Batcher's merge exchange, or the row itself."""
    top = 2 ** max(0, (count - 1).bit_length() - 1)
    for bit in (top >> shift for shift in range(top.bit_length())):
        limit, wanted, gap = top, 0, bit
        while gap:
            lows = np.flatnonzero(np.arange(count - gap) & bit == wanted)
            partners = np.arange(count, dtype=np.int32)
            partners[lows], partners[lows + gap] = lows + gap, lows
            yield partners
            limit, wanted, gap = limit // 2, bit, limit - bit


def _krum(stack: Stack, attackers: int, chosen: ArrayLike) -> jax.Array:
    _check_rows("Krum", stack, attackers, 2 * attackers + 3)

    # By differences, since products would cancel between near rows and overflow for far ones.
    def add(squares: jax.Array, block: jax.Array, _: jax.Array, new: jax.Array) -> jax.Array:
        block = jnp.where(new[None], block, 0)
        return squares + jax.lax.map(lambda row: ((block - row[None]) ** 2).sum(1), block)

    votes = stack.votes
    places = jnp.arange(len(votes))
    squares = _over_blocks(add, jnp.zeros((len(votes), len(votes)), stack.rows.dtype), stack.rows)
    others = votes[None] & (places[None] != places[:, None])
    nearest = places[None] < jnp.maximum(votes.sum() - attackers - 2, 1)
    scores = jnp.sort(jnp.where(others, squares, jnp.inf), axis=1).sum(1, where=nearest)
    ranks = jnp.argsort(jnp.lexsort((scores, ~votes)))
    return mean_of(stack.rows, votes & (ranks < jnp.maximum(chosen, 1)))


def _over_blocks(step: Callable[..., jax.Array], first: jax.Array, rows: jax.Array) -> jax.Array:
    """Carries `first` through `step(carried, block, start, new)` for each block of columns.

    The last block overlaps the one before, and `new` marks the columns that it adds.
    """
    total = rows.shape[1]
    room = _BLOCK if jax.default_backend() == "cpu" else 2**9 * _BLOCK
    width = min(total, max(128, room // len(rows) // 128 * 128))

    def on_block(number: jax.Array, carried: jax.Array) -> jax.Array:
        start = jnp.minimum(number * width, total - width)
        new = start + jnp.arange(width) >= number * width
        return step(carried, jax.lax.dynamic_slice_in_dim(rows, start, width, 1), start, new)

    return jax.lax.fori_loop(0, math.ceil(total / width), on_block, first)
