"""ConvNet3 to 7 of the activation study."""

import jax

from fedjax_act.errors import check_whole
from fedjax_act.nn.layers import max_pool
from fedjax_act.nn.models.network import Network, NormalizedConv

_WIDTH_MULTIPLES = (1, 1, 2, 2, 4, 4, 8)
DEPTHS = range(3, len(_WIDTH_MULTIPLES) + 1)


class ConvNet(Network, kw_only=True):
    """A plain classifier: 3x3 convolutions at full resolution, a 2x2 max-pool and a linear layer.

    The convolutions are the first `depth` of seven, which have 1, 1, 2, 2, 4, 4 and 8 times
    `width` filters. Weights and biases start as in PyTorch, uniform within `1 / sqrt(fan_in)`.
    The model maps [images, height, width, channels] to logits, [images, classes].

    Attributes:
        classes: The number of logits.
        act: The activation, any function of an array. The default is ReLU.
        norm: Makes the layer after each convolution; see `normalization`. The default is None.
        width: The first convolution's number of filters, by default 64.
        dtype: The dtype of the computation. Parameters, statistics and logits stay float32.
        depth: The number of convolutions, from 3 to 7, by default 4.

    Example:
        >>> model = fa.ConvNet(classes=10, act=jnp.tanh, width=4, depth=3)
        >>> images = np.zeros((2, 8, 8, 1), np.uint8)
        >>> logits, variables = jax.eval_shape(model.init_with_output, jax.random.key(0), images)
        >>> logits.shape
        (2, 10)
        >>> variables["params"]["conv1"]["kernel"].shape
        (3, 3, 1, 4)
    """

    depth: int = 4

    def __post_init__(self) -> None:
        check_whole("depth", self.depth, DEPTHS[0], DEPTHS[-1])
        super().__post_init__()

    def features(self, x: jax.Array, conv: NormalizedConv) -> jax.Array:
        for layer, multiple in enumerate(_WIDTH_MULTIPLES[: self.depth], start=1):
            name = f"conv{layer}"
            x = self.activate(name, conv(name, x, multiple * self.width))
        return max_pool(x).reshape(len(x), -1)
