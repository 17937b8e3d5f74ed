"""Batch and group normalisation, their variants, and every normalisation by name."""

import math
from collections.abc import Callable
from functools import partial
from typing import ClassVar, TypeAlias

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from fedjax_act.errors import InputError, check_choice
from fedjax_act.nn.moments import channel_moments, over_real_samples, rescale
from fedjax_act.nn.population import PopulationNorm

# Called with `name=`. The module gets `train` and `mask` where its `__call__` names them.
Norm: TypeAlias = Callable[..., nn.Module]

_EPSILON = 1e-5
_RUNNING_SHARE = 0.9  # As in PyTorch; Flax's default is 0.99.
_RELU_GAIN = math.sqrt(2 / (1 - 1 / math.pi))  # 1 over the deviation of relu(a standard normal)


class BatchNorm(nn.Module):
    """Batch normalisation that leaves padding out of its statistics.

    Flax's layer masks every pixel. This one masks one mean for each image, which is much cheaper.
    It keeps its running "mean" and "var" in the collection "batch_stats".

    Attributes:
        frozen: Whether training uses the running statistics too, and leaves them as they are. The
            scale and the bias still learn. It may be traced: `state.round >= 50` gives FixBN.
    """

    frozen: ArrayLike = False

    @nn.compact
    def __call__(
        self, x: jax.Array, *, train: bool = False, mask: jax.Array | None = None
    ) -> jax.Array:
        """Normalises each channel of `x`, [samples, ..., channels]. `mask` is False for padding."""
        running = (
            self.variable("batch_stats", "mean", jnp.zeros, x.shape[-1:]),
            self.variable("batch_stats", "var", jnp.ones, x.shape[-1:]),
        )
        if not train:
            return _normalize(self, x, *(statistic.value for statistic in running))
        moments = _moments(x, lambda means: over_real_samples(means, mask))
        if not self.is_initializing():
            for statistic, value in zip(running, moments, strict=True):
                moved = _RUNNING_SHARE * statistic.value + (1 - _RUNNING_SHARE) * value
                statistic.value = jnp.where(self.frozen, statistic.value, moved)
        used = (jnp.where(self.frozen, s.value, m) for s, m in zip(running, moments, strict=True))
        return _normalize(self, x, *used)


class GroupNorm(nn.Module):
    """Group normalisation: each image is normalised over its pixels and each group of channels.

    Attributes:
        groups: The number of groups. If it does not divide the number of channels, the greatest
            common divisor of the two is used.
    """

    groups: int = 4

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        size = x.shape[-1] // math.gcd(self.groups, x.shape[-1])

        def over_groups(means: jax.Array) -> jax.Array:
            return means.reshape(len(x), -1, size).mean(axis=-1).repeat(size, axis=-1)

        return _normalize(self, x, *_moments(x, over_groups))


class Gain(nn.Module):
    """A learnt scale and bias, which follow standardised weights in place of a normalisation.

    Filters of length 1 and mean 0 pass their input's variance on. A ReLU shrinks it, and a
    constant factor makes up for that.
    """

    standardizes_weights: ClassVar[bool] = True

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        scale = self.param("scale", nn.initializers.ones, x.shape[-1:])
        bias = self.param("bias", nn.initializers.zeros, x.shape[-1:])
        return rescale(x, _RELU_GAIN * scale, bias)


class StandardizedGroupNorm(GroupNorm):
    """Group normalisation that follows standardised weights."""

    standardizes_weights: ClassVar[bool] = True


def standardizes_weights(norm: object) -> bool:
    """Returns whether this layer, or class of layers, is meant to follow standardised weights."""
    return getattr(norm, "standardizes_weights", False)


NORMS: dict[str, Norm | None] = {
    "none": None,
    "bn": BatchNorm,
    "gn": GroupNorm,
    "ln": partial(GroupNorm, groups=1),
    "pn": PopulationNorm,
    "npn": partial(PopulationNorm, noise_variance=0.1),
    "fixbn": BatchNorm,
    "ws": Gain,
    "gn_ws": StandardizedGroupNorm,
}


def normalization(name: str) -> Norm | None:
    """Returns the normalisation of this name, to pass to a model as `norm`.

    "pn" and "npn" have the "scaled" form, which suits any optimiser. The command line uses the
    "projected" form instead. For that, pass `partial(PopulationNorm, form="projected")` as `norm`
    and train with `population_optimizer`.

    With "ws" and "gn_ws", this package's models standardise the weights before each such layer.
    Wrap a model of your own in `WeightStandardized`.

    Args:
        name: As for `--norm`: "none", "bn" (batch), "gn" (group, with up to 4 groups), "ln" (layer,
            which is one group), "pn" (`PopulationNorm`), "npn" (PN with noise of variance 0.1),
            "ws" (weight standardisation, with a learnt scale and bias) or "gn_ws" (with "gn").

    Returns:
        A callable that makes the Linen layer, or None for "none".

    Raises:
        InputError: If the name is none of these. "fixbn" needs the round: see `BatchNorm`.
    """
    name = check_choice("the normalisation", name, NORMS)
    if name == "fixbn":
        raise InputError(
            "FixBN depends on the round. Inside your step, make the model with "
            "norm=partial(fa.BatchNorm, frozen=state.round >= 50), or another round."
        )
    return NORMS[name]


def _moments(x: jax.Array, pool: Callable[[jax.Array], jax.Array]) -> tuple[jax.Array, jax.Array]:
    mean, square = map(pool, channel_moments(x))
    variance = square - mean**2
    return mean, jnp.where(variance < 0, 0, variance)


def _normalize(layer: nn.Module, x: jax.Array, mean: jax.Array, variance: jax.Array) -> jax.Array:
    scale = layer.param("scale", nn.initializers.ones, x.shape[-1:])
    bias = layer.param("bias", nn.initializers.zeros, x.shape[-1:])
    factor = scale[None] * jnp.atleast_2d(jax.lax.rsqrt(variance + _EPSILON))
    return rescale(x, factor, bias[None] - jnp.atleast_2d(mean) * factor)
