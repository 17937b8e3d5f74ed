"""What the model families share: their arguments, and a convolution with its normalisation."""

from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from fedjax_act.errors import check_whole
from fedjax_act.nn.activations import Activation
from fedjax_act.nn.inputs import as_float
from fedjax_act.nn.layers import Conv
from fedjax_act.nn.models.initializers import he_normal, torch_uniform
from fedjax_act.nn.modes import accepted_by
from fedjax_act.nn.norms import BatchNorm, Norm, standardizes_weights
from fedjax_act.nn.standardized_weights import call_standardized

# conv(name, x, features, size=3, stride=1, **arguments of `Conv`), with its normalisation.
NormalizedConv = Callable[..., jax.Array]


class Network(nn.Module, kw_only=True):
    """The base of this package's image classifiers: a subclass's `features`, then a linear layer.

    Attributes:
        classes: The number of logits.
        act: The activation, any function of an array.
        norm: Makes the layer that follows each convolution, as from `normalization`, or is None.
        width: The first convolution's number of filters. The other convolutions scale with it.
        dtype: The dtype of the computation. Parameters, statistics and logits are float32.
    """

    classes: int
    act: Activation = jax.nn.relu
    norm: Norm | None = None
    width: int = 64
    dtype: DTypeLike = jnp.float32

    def __post_init__(self) -> None:
        check_whole("classes", self.classes)
        check_whole("width", self.width)
        super().__post_init__()

    @nn.compact
    def __call__(
        self, images: jax.Array, *, train: bool = False, mask: jax.Array | None = None
    ) -> jax.Array:
        """Computes the logits of a batch of images.

        Args:
            images: An array of shape [images, height, width, channels]. uint8 is scaled to [0, 1].
            train: Whether this is training. Only the normalisation layers read it.
            mask: Booleans of shape [images], False for padding, which then enters no batch
                statistic. By default, every image counts.

        Returns:
            The logits, float32 of shape [images, classes].
        """

        def conv(
            name: str, x: jax.Array, features: int, size: int = 3, stride: int = 1, **arguments: Any
        ) -> jax.Array:
            norm_name = arguments.pop("norm_name", f"{name}_norm")
            arguments |= {"dtype": self.dtype, "name": name}
            if x.ndim == 2:
                layer = nn.Dense(features, **self.head_init(x.shape[-1]) | arguments)
            else:  # Equal padding on both sides, as in PyTorch; "SAME" is lopsided at stride 2.
                defaults = {"padding": size // 2} | self.conv_defaults(size * size * x.shape[-1])
                arguments = defaults | arguments
                layer = Conv(features, (size, size), stride, **arguments)
            if self.norm is None:
                return layer(x)
            norm = self.norm(name=norm_name)
            if standardizes_weights(norm):  # Its kernel has as many axes as its input.
                return norm(call_standardized(layer, lambda layer: layer(x), x.ndim))
            return norm(layer(x), **accepted_by(norm, train=train, mask=mask))

        x = self.features(as_float(images), conv)
        head = nn.Dense(self.classes, dtype=self.dtype, name="head", **self.head_init(x.shape[-1]))
        return head(x).astype(jnp.float32)

    def features(self, x: jax.Array, conv: NormalizedConv) -> jax.Array:
        """Computes the input of the last linear layer. Each model family defines its own.

        Args:
            x: The images as floats, [images, height, width, channels].
            conv: `conv(name, x, features, size=3, stride=1, **arguments)` applies a new `Conv`
                with those further arguments, and then its normalisation, which `norm_name` may
                name. On rows of features it is a linear layer.

        Returns:
            An array of shape [images, features].
        """
        raise NotImplementedError

    @nn.nowrap
    def activate(self, name: str, x: jax.Array, act: Activation | None = None) -> jax.Array:
        """Applies `act`, by default the model's, and sows the result for `layer_outputs`."""
        x = (act or self.act)(x)
        self.sow("intermediates", f"{name}_act", x)
        return x

    def conv_defaults(self, fan_in: int) -> dict[str, Any]:
        """Returns the family's `Conv` arguments, for filters that each read `fan_in` values."""
        return self.head_init(fan_in)

    def head_init(self, fan_in: int) -> dict[str, Any]:
        """Returns the initialisers of a linear layer with `fan_in` inputs, as its arguments."""
        return {"kernel_init": torch_uniform(fan_in), "bias_init": torch_uniform(fan_in)}


class ResidualNetwork(Network, kw_only=True):
    """A network with He's initialisation, whose convolutions have a bias only without a `norm`."""

    norm: Norm | None = BatchNorm

    def conv_defaults(self, fan_in: int) -> dict[str, Any]:
        return {"kernel_init": he_normal, "use_bias": self.norm is None}
