"""Random crops and flips, on the device."""

from collections.abc import Callable
from typing import TypeAlias

import jax
import jax.numpy as jnp

from fedjax_act.errors import check_whole
from fedjax_act.keys import per_position
from fedjax_act.trees import PyTree

Augment: TypeAlias = Callable[[jax.Array, PyTree], PyTree]


def crop_and_flip(*, padding: int = 4, flip: bool = True) -> Augment:
    """Makes an augmentation that shifts and mirrors images at random, for `fedavg`'s `augment`.

    Each image is padded with zeros, cropped back to its size at a random place, and mirrored left
    to right half of the time. Every image of a batch gets its own draws.

    Args:
        padding: The pixels added on each side, and so the largest shift. 0 turns shifts off.
        flip: Whether to mirror.

    Returns:
        `augment(key, batch)`, which returns the dict `batch` with a new "x" of the same shape,
        [images, height, width, channels]. The other entries are unchanged.

    Example:
        >>> augment = fa.crop_and_flip(padding=1)
        >>> batch = {"x": np.zeros((2, 4, 4, 3), np.uint8), "y": np.array([0, 1])}
        >>> jax.eval_shape(augment, jax.random.key(0), batch)["x"].shape
        (2, 4, 4, 3)
    """
    check_whole("padding", padding, least=0)

    def augment_image(key: jax.Array, image: jax.Array) -> jax.Array:
        crop_key, flip_key = jax.random.split(key)
        top, left = jax.random.randint(crop_key, (2,), 0, 2 * padding + 1)
        padded = jnp.pad(image, ((padding, padding), (padding, padding), (0, 0)))
        if not flip:
            return jax.lax.dynamic_slice(padded, (top, left, 0), image.shape)
        mirrored = jax.random.bernoulli(flip_key)

        def by_slicing() -> jax.Array:
            cropped = jax.lax.dynamic_slice(padded, (top, left, 0), image.shape)
            return jnp.where(mirrored, cropped[:, ::-1], cropped)

        def by_pixel() -> jax.Array:
            rows, columns = map(jnp.arange, image.shape[:2])
            pixels = top + rows[:, None], left + jnp.where(mirrored, columns[::-1], columns)
            return padded.at[pixels].get(mode="promise_in_bounds", wrap_negative_indices=False)

        # XLA's code for a CPU takes ten times as long to mirror a slice as to gather its pixels.
        return jax.lax.platform_dependent(cpu=by_pixel, default=by_slicing)

    def augment(key: jax.Array, batch: PyTree) -> PyTree:
        keys = per_position(key, len(batch["x"]))
        return {**batch, "x": jax.vmap(augment_image)(keys, batch["x"])}

    return augment
