"""MobileNetV2 (Sandler et al., 2018), with the usual strides for 32x32 images."""

import math
from typing import Any

import jax

from fedjax_act.nn.models.network import NormalizedConv, ResidualNetwork

_STANDARD_WIDTH = 32
_LAST_FEATURES = 1280
# expansion, features, blocks, the first block's stride
_STAGES = (
    (1, 16, 1, 1),
    (6, 24, 2, 1),
    (6, 32, 3, 2),
    (6, 64, 4, 2),
    (6, 96, 3, 1),
    (6, 160, 3, 2),
    (6, 320, 1, 1),
)


class MobileNetV2(ResidualNetwork, kw_only=True):
    """MobileNetV2 (Sandler et al., 2018) is a classifier of 17 inverted residual blocks.

    This form is for 32x32 images: the first convolution and the second stage have stride 1, and
    there is no dropout. The model maps [images, height, width, channels] to logits,
    [images, classes].

    Attributes:
        classes: The number of logits.
        act: The activation, which takes the place of ReLU6. The default is ReLU.
        norm: Makes the layer after each convolution; see `normalization`. The default is batch
            normalisation. With None, the convolutions get a bias.
        width: The first convolution's number of filters, by default 32. The others scale with it.
        dtype: The dtype of the computation. Parameters, statistics and logits stay float32.
    """

    width: int = _STANDARD_WIDTH

    def features(self, x: jax.Array, conv: NormalizedConv) -> jax.Array:
        def layer(name: str, x: jax.Array, features: int, **arguments: Any) -> jax.Array:
            return self.activate(name, conv(name, x, features, **arguments))

        x = layer("stem", x, self.width)
        for stage, (expansion, features, blocks, stride) in enumerate(_STAGES, start=1):
            for block in range(blocks):
                name = f"stage{stage}_block{block + 1}"
                hidden = expansion * x.shape[-1]
                step = stride if block == 0 else 1
                y = layer(f"{name}_expand", x, hidden, size=1) if expansion > 1 else x
                y = layer(f"{name}_depthwise", y, hidden, stride=step, feature_group_count=hidden)
                y = conv(f"{name}_project", y, self._scaled(features), size=1)
                x = y + x if block else y
        return layer("last", x, self._scaled(_LAST_FEATURES), size=1).mean(axis=(1, 2))

    def _scaled(self, features: int) -> int:
        return math.ceil(features * self.width / _STANDARD_WIDTH)
