"""ResNet18 (He et al., 2016) in its form for ImageNet."""

from typing import Any

import flax.linen as nn
import jax

from fedjax_act.nn.models.network import NormalizedConv, ResidualNetwork

IMAGENET_SCALING = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)  # each channel's mean, deviation


class ResNet18(ResidualNetwork, kw_only=True):
    """ResNet18 as timm and torchvision have it, so that it loads their weights.

    A 7x7 convolution and a 3x3 max-pool each halve the resolution. Four stages of two blocks
    follow, of which the last three halve it again. It maps [images, height, width, channels] to
    logits, [images, classes]. A grey image is taken as three equal channels.

    Attributes:
        classes: The number of logits.
        act: The activation, any function of an array. The default is ReLU.
        norm: Makes the layer after each convolution; see `normalization`. The default is batch
            normalisation. With None, the convolutions get a bias.
        width: The first convolution's number of filters, by default 64.
        dtype: The dtype of the computation. Parameters, statistics and logits stay float32.
    """

    def features(self, x: jax.Array, conv: NormalizedConv) -> jax.Array:
        x = x.repeat(3, axis=-1) if x.shape[-1] == 1 else x
        x = conv("conv1", x, self.width, size=7, stride=2, norm_name="bn1")
        one_pixel: Any = ((1, 1), (1, 1))  # Flax takes pairs, but declares a string.
        x = nn.max_pool(self.activate("conv1", x), (3, 3), (2, 2), padding=one_pixel)
        for stage in range(4):
            for block in range(2):
                stride = 2 if stage > 0 and block == 0 else 1
                x = self._block(f"layer{stage + 1}_{block}", x, conv, self.width * 2**stage, stride)
        return x.mean(axis=(1, 2))

    def _block(
        self, name: str, x: jax.Array, conv: NormalizedConv, features: int, stride: int
    ) -> jax.Array:
        y = conv(f"{name}_conv1", x, features, stride=stride, norm_name=f"{name}_bn1")
        y = self.activate(f"{name}_conv1", y)
        y = conv(f"{name}_conv2", y, features, norm_name=f"{name}_bn2")
        if stride > 1:
            first, second = f"{name}_downsample_0", f"{name}_downsample_1"
            x = conv(first, x, features, size=1, stride=stride, norm_name=second)
        return self.activate(f"{name}_conv2", y + x)
