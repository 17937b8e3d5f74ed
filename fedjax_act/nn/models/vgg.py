"""VGG-16 (Simonyan and Zisserman, 2015) in its usual form for CIFAR."""

from typing import Any

import jax

from fedjax_act.nn.layers import max_pool
from fedjax_act.nn.models.initializers import he_normal
from fedjax_act.nn.models.network import Network, NormalizedConv
from fedjax_act.nn.norms import BatchNorm, Norm

_STAGES = ((1, 2), (2, 2), (4, 3), (8, 3), (8, 3))  # multiple of the width, convolutions


class VGG16(Network, kw_only=True):
    """VGG-16 (Simonyan and Zisserman, 2015) is a deep plain classifier, here in its CIFAR form.

    Five stages hold 2, 2, 3, 3 and 3 convolutions of size 3x3, with 1, 2, 4, 8 and 8 times `width`
    filters, and each stage ends in a 2x2 max-pool. The mean over the remaining pixels goes to one
    linear layer. The model maps [images, height, width, channels] to logits, [images, classes].

    Attributes:
        classes: The number of logits.
        act: The activation, any function of an array. The default is ReLU.
        norm: Makes the layer after each convolution, or is None; see `normalization`. The default
            is batch normalisation.
        width: The first convolution's number of filters, by default 64.
        dtype: The dtype of the computation. Parameters, statistics and logits stay float32.
    """

    norm: Norm | None = BatchNorm

    def features(self, x: jax.Array, conv: NormalizedConv) -> jax.Array:
        for stage, (multiple, layers) in enumerate(_STAGES, start=1):
            for layer in range(1, layers + 1):
                name = f"stage{stage}_conv{layer}"
                x = self.activate(name, conv(name, x, multiple * self.width))
            x = max_pool(x)
        return x.mean(axis=(1, 2))

    def conv_defaults(self, fan_in: int) -> dict[str, Any]:
        return {"kernel_init": he_normal}
