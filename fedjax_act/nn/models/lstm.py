"""The character model of McMahan et al. (2017), with which federated Shakespeare is published."""

import flax.linen as nn
import jax
import jax.numpy as jnp

from fedjax_act.errors import check_whole
from fedjax_act.nn.models.initializers import torch_uniform
from fedjax_act.nn.models.text import TextNetwork
from fedjax_act.nn.recurrence import lstm_states


class LSTM(TextNetwork, kw_only=True):
    """An embedding, layers of long short-term memory, and a linear layer.

    The weights start as in PyTorch. Its gates are fixed, so `act` and `norm` have no effect.

    Attributes:
        classes: The number of outputs.
        vocabulary: The number of different tokens.
        each_token: Whether each token gets outputs. Otherwise a whole text does.
        width: The units of each layer, by default 256.
        depth: The number of layers, by default 2.
        embedding: The size of a token's embedding, by default 8.
        dtype: The dtype of the computation. Parameters and outputs stay float32.
    """

    width: int = 256
    depth: int = 2
    embedding: int = 8

    def __post_init__(self) -> None:
        check_whole("depth", self.depth)
        check_whole("embedding", self.embedding)
        super().__post_init__()

    def states(self, tokens: jax.Array, is_real: jax.Array, train: bool) -> jax.Array:
        normal = nn.initializers.normal(1)
        embed = nn.Embed(self.vocabulary, self.embedding, embedding_init=normal, name="embedding")
        x = embed(tokens.T)  # Time comes first, as the scan needs it.
        for layer in range(1, self.depth + 1):
            start = self.head_init(self.width)
            dense = nn.Dense(4 * self.width, dtype=self.dtype, name=f"lstm{layer}_input", **start)
            x = _Recurrence(name=f"lstm{layer}_state")(dense(x))
        return x.swapaxes(0, 1)


class _Recurrence(nn.Module):
    @nn.compact
    def __call__(self, from_inputs: jax.Array) -> jax.Array:
        width = from_inputs.shape[-1] // 4
        kernel = self.param("kernel", torch_uniform(width), (width, 4 * width))
        return lstm_states(from_inputs, jnp.asarray(kernel, from_inputs.dtype))
