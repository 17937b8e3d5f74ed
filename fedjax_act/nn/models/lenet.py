"""LeNet (LeCun et al., 1998), in the form that NIID-Bench uses."""

import math

import flax.linen as nn
import jax

from fedjax_act.errors import InputError
from fedjax_act.nn.layers import max_pool
from fedjax_act.nn.models.network import Network, NormalizedConv

SMALLEST_SIDE = 14
_STANDARD_WIDTH = 6


class LeNet(Network, kw_only=True):
    """LeNet (LeCun et al., 1998) is a small classifier, here in the form that NIID-Bench uses.

    Two unpadded 5x5 convolutions, each with a 2x2 max-pool, lead to linear layers of 120, 84 and
    `classes` units. The model maps [images, height, width, channels] to logits, [images, classes].
    It raises `InputError` for images with a side of fewer than 14 pixels.

    Attributes:
        classes: The number of logits.
        act: The activation, any function of an array. The default is ReLU.
        norm: Makes the layer after each convolution; see `normalization`. The default is None.
        width: The first convolution's number of filters, by default 6. The second has 16 / 6
            times as many, rounded up. The linear layers keep their units.
        dtype: The dtype of the computation. Parameters, statistics and logits stay float32.
    """

    width: int = _STANDARD_WIDTH

    def features(self, x: jax.Array, conv: NormalizedConv) -> jax.Array:
        check_sides("LeNet", x)
        for name, features in (("conv1", 6), ("conv2", 16)):
            features = math.ceil(features * self.width / _STANDARD_WIDTH)
            x = max_pool(self.activate(name, conv(name, x, features, size=5, padding="VALID")))
        x = x.reshape(len(x), -1)
        for name, features in (("dense1", 120), ("dense2", 84)):
            dense = nn.Dense(features, dtype=self.dtype, name=name, **self.head_init(x.shape[-1]))
            x = self.activate(name, dense(x))
        return x


def check_sides(model: str, images: jax.Array) -> None:
    """Refuses images of which two unpadded 5x5 convolutions with their pools leave nothing."""
    if min(images.shape[1:3]) < SMALLEST_SIDE:
        raise InputError(
            f"{model} needs images of at least {SMALLEST_SIDE}x{SMALLEST_SIDE}, not "
            f"{images.shape[1]}x{images.shape[2]}. Resize them, as to 28x28."
        )
