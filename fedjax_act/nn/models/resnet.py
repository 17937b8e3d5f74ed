"""The CIFAR ResNets (He et al., 2016)."""

from typing import Any

import jax
import jax.numpy as jnp

from fedjax_act.errors import InputError, check_whole
from fedjax_act.nn.activations import Activation
from fedjax_act.nn.models.initializers import he_normal
from fedjax_act.nn.models.network import NormalizedConv, ResidualNetwork


class ResNet(ResidualNetwork, kw_only=True):
    """A residual classifier in the form that He et al. (2016) use for CIFAR.

    One convolution leads to three stages of two-convolution blocks, with 1, 2 and 4 times `width`
    filters. The second and third stage each halve the resolution. Shortcuts have no parameters:
    they subsample, and pad the channels with zeros. The mean over pixels goes to a linear layer.
    The model maps [images, height, width, channels] to logits, [images, classes].

    Attributes:
        classes: The number of logits.
        act: The activation, any function of an array. The default is ReLU.
        norm: Makes the layer after each convolution; see `normalization`. The default is batch
            normalisation. With None, the convolutions get a bias.
        width: The first convolution's number of filters, by default 16.
        dtype: The dtype of the computation. Parameters, statistics and logits stay float32.
        depth: The number of layers, `6n + 2` for `n` blocks a stage: 8, 14, 20 (the default), ...
        block_act: If given, the activation in all blocks. `act` then follows only the first
            convolution.
    """

    width: int = 16
    depth: int = 20
    block_act: Activation | None = None

    def __post_init__(self) -> None:
        if check_whole("depth", self.depth, least=8) % 6 != 2:
            raise InputError(f"depth must be 6n + 2, such as 20, 32 or 44, not {self.depth}.")
        super().__post_init__()

    def features(self, x: jax.Array, conv: NormalizedConv) -> jax.Array:
        x = self.activate("stem", conv("stem", x, self.width))
        for stage in range(3):
            for block in range(self.depth // 6):
                name = f"stage{stage + 1}_block{block + 1}"
                features = self.width * 2**stage
                stride = 2 if stage > 0 and block == 0 else 1
                first, second = f"{name}_conv1", f"{name}_conv2"
                y = self.activate(first, conv(first, x, features, stride=stride), self.block_act)
                y = conv(second, y, features) + _shortcut(x, features, stride)
                x = self.activate(second, y, self.block_act)
        return x.mean(axis=(1, 2))

    def head_init(self, fan_in: int) -> dict[str, Any]:
        return super().head_init(fan_in) | {"kernel_init": he_normal}


def _shortcut(x: jax.Array, features: int, stride: int) -> jax.Array:
    extra = features - x.shape[-1]
    if stride == 1 and extra == 0:
        return x
    x = jax.lax.slice(x, (0, 0, 0, 0), x.shape, (1, stride, stride, 1))
    return jnp.pad(x, ((0, 0), (0, 0), (0, 0), (extra // 2, extra - extra // 2)))
