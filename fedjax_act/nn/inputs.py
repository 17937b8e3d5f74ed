"""What goes into a model: pixels as floats, standardised."""

import jax
import jax.numpy as jnp

from fedjax_act.nn.modes import accepted_by
from fedjax_act.nn.moments import widened
from fedjax_act.nn.wrapper import Wrapper


def as_float(images: jax.Array) -> jax.Array:
    """Scales uint8 pixels to float32 in [0, 1]. Any other dtype passes unchanged."""
    return jnp.asarray(images, jnp.float32) / 255 if images.dtype == jnp.uint8 else images


class Standardized(Wrapper):
    """A wrapper that gives a model `(images - mean) / deviation`, channel by channel.

    uint8 images are scaled to [0, 1] first. The wrapper has no variables of its own and adds no
    level to the model's, so the same variables fit both. For a `Dataset`, write
    `fa.Standardized(model, *dataset.channel_statistics())`.

    Attributes:
        model: The Linen or NNX model that gets the standardised images.
        mean: Each channel's mean, for pixels in [0, 1]. It is empty for text, which stays as it is.
        deviation: Each channel's standard deviation, for pixels in [0, 1].
        target: A regression's mean and deviation, by which the model's outputs get their unit.
    """

    mean: tuple[float, ...]
    deviation: tuple[float, ...]
    target: tuple[float, ...] = ()

    def __call__(
        self, images: jax.Array, *, train: bool = False, mask: jax.Array | None = None
    ) -> jax.Array:
        """Standardises `images`, [images, height, width, channels], and returns the model's output.

        The model gets `train` and `mask` where its `__call__` names them.
        """
        x = as_float(images)
        if len(self.mean):
            mean, deviation = (jnp.array(v, ndmin=x.ndim) for v in (self.mean, self.deviation))
            # XLA makes this of a division by a constant, so a traced deviation rounds alike.
            x = (x - mean) * (1 / deviation)
        outputs = self.model(x, **accepted_by(self.model, train=train, mask=mask))
        if not len(self.target):
            return outputs
        return self.target[0] + self.target[1] * widened(outputs)
