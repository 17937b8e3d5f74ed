"""The CNN of McMahan et al. (2017), in the form that papers on personal models use."""

import flax.linen as nn
import jax

from fedjax_act.nn.layers import max_pool
from fedjax_act.nn.models.lenet import check_sides
from fedjax_act.nn.models.network import Network, NormalizedConv

_UNITS = 512


class CNN(Network, kw_only=True):
    """The CNN of McMahan et al. (2017), without padding, as the PFLlib benchmark has it.

    Two 5x5 convolutions, each with a 2x2 max-pool, lead to linear layers of 512 and `classes`
    units. It raises `InputError` for images with a side of fewer than 14 pixels.

    Attributes:
        classes: The number of logits.
        act: The activation, any function of an array. The default is ReLU.
        norm: Makes the layer after each convolution; see `normalization`. The default is None.
        width: The first convolution's number of filters, by default 32. The second has twice as
            many. The linear layers keep their units.
        dtype: The dtype of the computation. Parameters, statistics and logits stay float32.
    """

    width: int = 32

    def features(self, x: jax.Array, conv: NormalizedConv) -> jax.Array:
        check_sides("CNN", x)
        for name, features in (("conv1", self.width), ("conv2", 2 * self.width)):
            x = max_pool(self.activate(name, conv(name, x, features, size=5, padding="VALID")))
        x = x.reshape(len(x), -1)
        dense = nn.Dense(_UNITS, dtype=self.dtype, name="dense", **self.head_init(x.shape[-1]))
        return self.activate("dense", dense(x))
