"""A small transformer, in which the activation and the normalisation can be chosen."""

from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from fedjax_act.errors import InputError, check_whole
from fedjax_act.nn.models.text import TextNetwork, attend, check_heads
from fedjax_act.nn.modes import accepted_by
from fedjax_act.nn.norms import NORMS, BatchNorm, Norm, standardizes_weights

_LONGEST_PERIOD = 10_000


class Transformer(TextNetwork, kw_only=True):
    """A transformer that normalises before each attention, each hidden layer and the head.

    Positions are sinusoids, so one model takes texts of any length. A normalisation sees each real
    token as a sample. With `each_token`, attention is causal, and BatchNorm is refused.

    Attributes:
        classes: The number of outputs.
        vocabulary: The number of different tokens.
        each_token: Whether each token gets outputs. Otherwise a whole text does.
        act: The activation of the hidden layers. The default is ReLU.
        norm: Makes the normalisation layers; see `normalization`. The default is "ln".
        width: The size of a token's state, by default 128. A hidden layer has four times as many.
        depth: The number of blocks, by default 2.
        heads: The number of attention heads, by default 4.
        dtype: The dtype of the computation. Parameters, statistics and outputs stay float32.
    """

    norm: Norm | None = NORMS["ln"]
    width: int = 128
    depth: int = 2
    heads: int = 4

    def __post_init__(self) -> None:
        check_whole("depth", self.depth)
        check_heads(self.width, self.heads)
        super().__post_init__()

    def states(self, tokens: jax.Array, is_real: jax.Array, train: bool) -> jax.Array:
        normal = nn.initializers.normal(1)
        embed = nn.Embed(self.vocabulary, self.width, embedding_init=normal, name="embedding")
        length = tokens.shape[1]
        x = (embed(tokens) + _sinusoids(length, self.width)[None]).astype(self.dtype)
        dense = partial(self.dense, is_real=is_real)
        visible = is_real[:, None]
        if self.each_token:
            visible &= np.tri(length, dtype=bool)[None]
        for number in range(1, self.depth + 1):
            block = f"block{number}"
            y = self._normalize(f"{block}_attention_norm", x, is_real, train)
            query, key, value = (
                dense(f"{block}_{name}", y, self.width) for name in ("query", "key", "value")
            )
            attended = attend(query, key, value, visible, self.heads)
            x += dense(f"{block}_attended", attended, self.width)
            y = self._normalize(f"{block}_hidden_norm", x, is_real, train)
            y = self.activate(f"{block}_hidden", dense(f"{block}_hidden", y, 4 * self.width))
            x += dense(f"{block}_output", y, self.width)
        return self._normalize("final_norm", x, is_real, train)

    @nn.nowrap
    def _normalize(self, name: str, x: jax.Array, is_real: jax.Array, train: bool) -> jax.Array:
        if self.norm is None:
            return x
        norm = self.norm(name=name)
        if self.each_token and isinstance(norm, BatchNorm | nn.BatchNorm):
            raise InputError(
                "BatchNorm's statistics would show each token the later ones that it is to "
                "predict. Use --norm=ln, gn, pn, npn or none."
            )
        if standardizes_weights(norm):
            raise InputError(
                "a transformer normalises sums of many layers, so no one layer's weights can be "
                "standardised in its place. Choose another --norm."
            )
        rows = x.reshape(-1, x.shape[-1])
        return norm(rows, **accepted_by(norm, train=train, mask=is_real.ravel())).reshape(x.shape)


def _sinusoids(length: int, width: int) -> jax.Array:
    """Returns the positions' encoding of Vaswani et al. (2017), [length, width]."""
    channels = np.arange(width)
    angles = np.outer(np.arange(length), _LONGEST_PERIOD ** (-(channels - channels % 2) / width))
    return jnp.asarray(np.where(channels % 2, np.cos(angles), np.sin(angles)), jnp.float32)
