"""Means by channel, which leave padding out. Activations are [samples, ..., channels]."""

import jax
import jax.numpy as jnp


def widened(x: jax.Array) -> jax.Array:
    """Returns `x` in float32 at least, in which statistics and a CPU's convolutions are summed."""
    return x.astype(jnp.promote_types(x.dtype, jnp.float32))


def channel_means(x: jax.Array) -> jax.Array:
    """Returns each sample's mean of each channel, [samples, channels]."""
    return x.reshape(len(x), -1, x.shape[-1]).mean(axis=1)


def channel_moments(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns the `channel_means` of `x` and of its square. Centring first would cost a copy."""
    return channel_means(widened(x)), channel_means(widened(x) ** 2)


def over_real_samples(means: jax.Array, mask: jax.Array | None) -> jax.Array:
    """Averages [samples, channels] over the samples that are not padding."""
    if mask is None:
        return means.mean(axis=0)
    # All layers share this one division. XLA would compile each of theirs as an operation apart.
    share = 1 / jnp.maximum(mask.sum(dtype=means.dtype), 1)
    return means.sum(axis=0, where=mask[:, None]) * share


def mask_by_value(mask: jax.Array | None, x: jax.Array) -> jax.Array | None:
    """Returns the samples' mask as Flax's BatchNorm takes it, or None if `x` has other rows."""
    if mask is None or x.shape[:1] != mask.shape:
        return None
    return mask.reshape(-1, *[1] * (x.ndim - 1))


def over_channels(values: jax.Array, x: jax.Array) -> jax.Array:
    """Reshapes [channels] or [samples, channels] to broadcast against `x`."""
    return values.reshape(-1, *[1] * (x.ndim - 2), x.shape[-1])


def rescale(x: jax.Array, factor: jax.Array, offset: jax.Array) -> jax.Array:
    return (x * over_channels(factor, x) + over_channels(offset, x)).astype(x.dtype)
