"""The encoder of BERT (Devlin et al., 2019) and of RoBERTa (Liu et al., 2019)."""

from functools import partial

import flax.linen as nn
import jax

from fedjax_act.errors import InputError, check_number, check_whole
from fedjax_act.nn.activations import Activation, exact_gelu
from fedjax_act.nn.models.text import TextNetwork, attend, check_heads


class BERT(TextNetwork, kw_only=True):
    """A BERT or RoBERTa encoder, with a linear layer on the mean of its tokens' last states.

    `--init` sets the attributes from a repository's own config. The defaults are those of MiniLM.
    Its normalisation is LayerNorm, so `norm` has no effect.

    Attributes:
        classes: The number of outputs.
        vocabulary: The number of different tokens.
        act: The activation of the hidden layers. The default is the exact GeLU.
        width: The size of a token's state.
        depth: The number of layers.
        heads: The number of attention heads.
        hidden: The units of a hidden layer.
        embeddings: The rows of the tokens' table, if there are more than tokens.
        positions: The rows of the positions' table.
        first_position: The first token's row there. It is 2 in RoBERTa.
        segments: The rows of the segments' table, of which a text uses the first.
        epsilon: That of LayerNorm.
        dropout: The share of states that training drops.
        attention_dropout: The share of attention weights that training drops.
        dtype: The dtype of the computation. Parameters and outputs stay float32.
    """

    act: Activation = exact_gelu
    width: int = 384
    depth: int = 6
    heads: int = 12
    hidden: int = 1536
    embeddings: int | None = None
    positions: int = 512
    first_position: int = 0
    segments: int = 2
    epsilon: float = 1e-12
    dropout: float = 0.1
    attention_dropout: float = 0.1

    def __post_init__(self) -> None:
        for name in ("depth", "hidden", "positions", "segments"):
            check_whole(name, getattr(self, name))
        for name in ("dropout", "attention_dropout", "epsilon"):
            check_number(name, getattr(self, name), "from 0 to below 1", lambda x: 0 <= x < 1)
        check_whole("first_position", self.first_position, 0)
        check_heads(self.width, self.heads)
        if self.each_token:
            raise InputError(
                "BERT's tokens see the later ones that they would have to predict. Use "
                "--model=transformer or lstm."
            )
        if self.embeddings is not None and self.embeddings < self.vocabulary:
            raise InputError(
                f"the tokeniser has {self.vocabulary:,} tokens, and the weights are for "
                f"{self.embeddings:,}. Use their own tokeniser."
            )
        super().__post_init__()

    def states(self, tokens: jax.Array, is_real: jax.Array, train: bool) -> jax.Array:
        def drop(x: jax.Array, rate: float = self.dropout) -> jax.Array:
            return nn.Dropout(rate, deterministic=not train)(x)

        x = drop(self._normalize("embedding_norm", self._embed(tokens)))
        dense = partial(self.dense, is_real=is_real)
        drop_weights = partial(drop, rate=self.attention_dropout)
        for number in range(self.depth):
            layer = f"layer{number}"
            query, key, value = (
                dense(f"{layer}_{name}", x, self.width) for name in ("query", "key", "value")
            )
            y = attend(query, key, value, is_real[:, None], self.heads, drop_weights)
            y = drop(dense(f"{layer}_attended", y, self.width))
            x = self._normalize(f"{layer}_attention_norm", x + y)
            y = self.activate(f"{layer}_hidden", dense(f"{layer}_hidden", x, self.hidden))
            y = drop(dense(f"{layer}_output", y, self.width))
            x = self._normalize(f"{layer}_output_norm", x + y)
        self.sow("intermediates", "states", x)
        return x

    @nn.nowrap
    def _embed(self, tokens: jax.Array) -> jax.Array:
        def table(name: str, rows: int) -> nn.Embed:
            start = nn.initializers.normal(0.02)
            return nn.Embed(rows, self.width, embedding_init=start, name=name)

        length, most = tokens.shape[1], self.positions - self.first_position
        if length > most:
            raise InputError(
                f"this encoder takes {most:,} tokens, and a text has {length:,}. Give "
                f"--max-tokens={most}."
            )
        positions = table("positions", self.positions).embedding[self.first_position :][:length]
        segment = table("segments", self.segments).embedding[:1]
        words = table("embedding", self.embeddings or self.vocabulary)(tokens)
        return words + (positions + segment)[None]

    @nn.nowrap
    def _normalize(self, name: str, x: jax.Array) -> jax.Array:
        return nn.LayerNorm(self.epsilon, self.dtype, use_fast_variance=False, name=name)(x)
