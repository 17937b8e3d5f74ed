"""What the models of text share: their arguments, their head, and attention."""

import math
from collections.abc import Callable

import flax.linen as nn
import jax
import jax.numpy as jnp

from fedjax_act.data.tokenizer import PADDING
from fedjax_act.errors import InputError, check_whole
from fedjax_act.nn.models.network import Network
from fedjax_act.nn.moments import widened


class TextNetwork(Network, kw_only=True):
    """The base of this package's models of text: a subclass's `states`, then a linear layer.

    Attributes:
        vocabulary: The number of different tokens.
        each_token: Whether each token gets outputs, which depend on no later one. Otherwise the
            linear layer gets the mean of the states of a text's real tokens.
    """

    vocabulary: int
    each_token: bool = False

    def __post_init__(self) -> None:
        check_whole("vocabulary", self.vocabulary)
        super().__post_init__()

    @nn.compact
    def __call__(
        self, tokens: jax.Array, *, train: bool = False, mask: jax.Array | None = None
    ) -> jax.Array:
        """Computes the outputs of a batch of texts.

        Args:
            tokens: Integers of shape [texts, tokens]. A short text ends in -1 for padding.
            train: Whether this is training.
            mask: Booleans of shape [texts], False for texts that only fill the batch.

        Returns:
            An array of float32, [texts, classes] or, with `each_token`, [texts, tokens, classes].
        """
        is_real = tokens != PADDING
        counts = is_real if mask is None else is_real & mask[:, None]
        x = self.states(jnp.maximum(tokens, 0), counts, train)
        if not self.each_token:
            total = widened(x).sum(axis=1, where=counts[..., None])
            x = total / jnp.maximum(counts.sum(axis=1, keepdims=True), 1)
        return self.dense("head", x, self.classes).astype(jnp.float32)

    def states(self, tokens: jax.Array, is_real: jax.Array, train: bool) -> jax.Array:
        """Returns [texts, tokens, features]. Tokens that are not real must change no others."""
        raise NotImplementedError

    @nn.nowrap
    def dense(
        self, name: str, x: jax.Array, features: int, is_real: jax.Array | None = None
    ) -> jax.Array:
        """Applies a new linear layer. Padding becomes 0 first, which the CPU kernels pass over."""
        if is_real is not None:
            x = jnp.where(is_real[..., None], x, 0)
        return nn.Dense(features, dtype=self.dtype, name=name, **self.head_init(x.shape[-1]))(x)


def check_heads(width: int, heads: int) -> None:
    if width % check_whole("heads", heads):
        raise InputError(f"the width, {width}, must be a multiple of the {heads} heads.")


def attend(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    visible: jax.Array,
    heads: int,
    dropout: Callable[[jax.Array], jax.Array] = lambda weights: weights,
) -> jax.Array:
    """Attends within each text. The first three are [texts, tokens, width].

    `visible` broadcasts to [texts, tokens that look, tokens that are seen].
    """
    shape = query.shape
    query, key, value = (each.reshape(*shape[:2], heads, -1) for each in (query, key, value))
    scores = widened(jnp.einsum("bqhd,bkhd->bhqk", query, key)) / math.sqrt(query.shape[-1])
    # Infinity would give NaN to a text that is all padding.
    scores = jnp.where(visible[:, None], scores, jnp.finfo(scores.dtype).min)
    weights = dropout(jax.nn.softmax(scores).astype(value.dtype))
    return jnp.einsum("bhqk,bkhd->bqhd", weights, value).reshape(shape)
