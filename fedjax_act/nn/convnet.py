"""ConvNet3 to 7 of the activation study."""

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from fedjax_act.errors import check_whole
from fedjax_act.nn.activations import Activation
from fedjax_act.nn.conv import Conv
from fedjax_act.nn.inputs import as_float
from fedjax_act.nn.layers import max_pool, torch_uniform

_WIDTH_MULTIPLES = (1, 1, 2, 2, 4, 4, 8)
DEPTHS = range(3, len(_WIDTH_MULTIPLES) + 1)


class ConvNet(nn.Module, kw_only=True):
    """`depth` 3x3 convolutions at full resolution, one 2x2 max-pool and one linear layer.

    `dtype` is that of the computation; parameters and logits are float32.
    """

    classes: int
    act: Activation = jax.nn.relu
    depth: int = 4
    width: int = 64
    dtype: DTypeLike = jnp.float32

    def __post_init__(self) -> None:
        check_whole("classes", self.classes)
        check_whole("depth", self.depth, DEPTHS[0], DEPTHS[-1])
        check_whole("width", self.width)
        super().__post_init__()

    @nn.compact
    def __call__(self, images: jax.Array) -> jax.Array:
        x = as_float(images)
        for layer, multiple in enumerate(_WIDTH_MULTIPLES[: self.depth], start=1):
            init = torch_uniform(fan_in=9 * x.shape[-1])
            conv = Conv(
                multiple * self.width,
                (3, 3),
                dtype=self.dtype,
                kernel_init=init,
                bias_init=init,
                name=f"conv{layer}",
            )
            x = self.act(conv(x))
        x = max_pool(x).reshape(len(x), -1)
        init = torch_uniform(fan_in=x.shape[-1])
        head = nn.Dense(
            self.classes, dtype=self.dtype, kernel_init=init, bias_init=init, name="head"
        )
        return head(x).astype(jnp.float32)
