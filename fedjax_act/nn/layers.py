"""A convolution and a pool that are fast even in a model which is applied by itself."""

from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax

from fedjax_act.nn.kernels.fusion import accelerated


class Conv(nn.Conv):
    """A `flax.linen.Conv` that is `accelerated`, with the same arguments and params.

    This package's models are made of it. A model of your own trains just as fast with Flax's.

    In 2D, it maps [images, height, width, channels] to [images, new height, new width, features].
    The main arguments follow, and `flax.linen.Conv` describes the rest.

    Attributes:
        features: The number of filters.
        kernel_size: The size of a filter, such as `(3, 3)`.
        strides: The step between windows, by default 1.
        padding: "SAME" (the default), "VALID", or the amounts to pad by.
        feature_group_count: The number of groups that the channels are cut into, by default 1.
        use_bias: Whether to add a bias, by default True.
        conv_general_dilated: The function that convolves. Its default is the fast path.
    """

    conv_general_dilated: Callable[..., Any] | None = accelerated(jax.lax.conv_general_dilated)


@accelerated
def max_pool(x: jax.Array) -> jax.Array:
    """Takes the maximum of each 2x2 window of pixels, at stride 2.

    An odd last row or column is dropped, unless it is the only one. Where values tie, the whole
    gradient goes to the first of them.

    Args:
        x: An array of shape [images, height, width, channels].

    Returns:
        An array of shape [images, max(height // 2, 1), max(width // 2, 1), channels].
    """
    window = tuple(min(side, 2) for side in x.shape[1:3])
    return x if window == (1, 1) else nn.max_pool(x, window, strides=window)
