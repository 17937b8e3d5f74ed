"""Means by channel, which leave padding out. Activations are [samples, ..., channels]."""

import jax
import jax.numpy as jnp

from fedjax_act.nn.conv.native.fusion import known_moments, note_rescaled


def widened(x: jax.Array) -> jax.Array:
    """Statistics, and a CPU's convolutions, are summed in float32 at least."""
    return x.astype(jnp.promote_types(x.dtype, jnp.float32))


def channel_means(x: jax.Array) -> jax.Array:
    """[samples, channels]."""
    return x.reshape(len(x), -1, x.shape[-1]).mean(axis=1)


def channel_moments(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The means of `x` and of its square. Centring first would cost a copy of `x`."""
    return known_moments(x) or (channel_means(widened(x)), channel_means(widened(x) ** 2))


def over_real_samples(means: jax.Array, mask: jax.Array | None) -> jax.Array:
    """[samples, channels] to [channels]."""
    if mask is None:
        return means.mean(axis=0)
    return means.sum(axis=0, where=mask[:, None]) / jnp.maximum(mask.sum(), 1)


def mask_by_value(mask: jax.Array | None, x: jax.Array) -> jax.Array | None:
    """[samples] in the form that Flax's BatchNorm takes, or None if `x` has other rows."""
    fits = mask is not None and x.shape[:1] == mask.shape
    return mask.reshape(-1, *[1] * (x.ndim - 1)) if fits else None  # type: ignore


def over_channels(values: jax.Array, x: jax.Array) -> jax.Array:
    """[channels] or [samples, channels], shaped to broadcast against `x`."""
    return values.reshape(-1, *[1] * (x.ndim - 2), x.shape[-1])


def rescale(x: jax.Array, factor: jax.Array, offset: jax.Array) -> jax.Array:
    y = (x * over_channels(factor, x) + over_channels(offset, x)).astype(x.dtype)
    note_rescaled(y, x, factor, offset)
    return y
