"""The benchmark's models as a user writes them in Flax, with nothing of this package in them."""

from functools import partial

import flax.linen as nn
import jax


class Cnn(nn.Module):
    """That of pfl-research's CIFAR-10 benchmark."""

    @nn.compact
    def __call__(self, x: jax.Array, train: bool = False) -> jax.Array:
        x = nn.relu(nn.Conv(32, (3, 3), padding="VALID")(x))
        x = nn.relu(nn.Conv(64, (3, 3), padding="VALID")(x))
        x = nn.max_pool(x, (2, 2), strides=(2, 2))
        x = nn.Dropout(0.25, deterministic=not train)(x)
        x = nn.relu(nn.Dense(128)(x.reshape(len(x), -1)))
        return nn.Dense(10)(nn.Dropout(0.5, deterministic=not train)(x))


class ConvNet4(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array, train: bool = False) -> jax.Array:
        for features in (64, 64, 128, 128):
            x = nn.tanh(nn.Conv(features, (3, 3))(x))
        x = nn.max_pool(x, (2, 2), strides=(2, 2))
        return nn.Dense(10)(x.reshape(len(x), -1))


class Cnn5x5(nn.Module):
    """The network of McMahan et al. (2017), unpadded, as PFLlib has it."""

    @nn.compact
    def __call__(self, x: jax.Array, train: bool = False) -> jax.Array:
        for features in (32, 64):
            x = nn.relu(nn.Conv(features, (5, 5), padding="VALID")(x))
            x = nn.max_pool(x, (2, 2), strides=(2, 2))
        x = nn.relu(nn.Dense(512)(x.reshape(len(x), -1)))
        return nn.Dense(10)(x)


class ResNet8(nn.Module):
    """Three residual blocks, of which the last two halve the image and project their shortcut."""

    @nn.compact
    def __call__(self, x: jax.Array, train: bool = False) -> jax.Array:
        conv = partial(nn.Conv, use_bias=False)
        norm = partial(nn.BatchNorm, use_running_average=not train, momentum=0.9)
        x = conv(32, (3, 3))(x)
        x = nn.relu(norm()(x))
        for features, stride in ((32, 1), (64, 2), (128, 2)):
            y = conv(features, (3, 3), stride)(x)
            y = nn.relu(norm()(y))
            y = conv(features, (3, 3))(y)
            y = norm()(y)
            if stride > 1:
                x = conv(features, (1, 1), stride)(x)
                x = norm()(x)
            x = nn.relu(x + y)
        return nn.Dense(10)(x.mean(axis=(1, 2)))


class Transformer(nn.Module):
    """A vision transformer of four layers, on 64 patches of 4x4 pixels."""

    @nn.compact
    def __call__(self, x: jax.Array, train: bool = False) -> jax.Array:
        x = nn.Conv(96, (4, 4), strides=4, padding="VALID")(x).reshape(len(x), -1, 96)
        x = x + self.param("positions", nn.initializers.normal(0.02), x.shape[1:])
        for _ in range(4):
            y = nn.LayerNorm()(x)
            x = x + nn.MultiHeadDotProductAttention(num_heads=4)(y)
            y = nn.LayerNorm()(x)
            y = nn.gelu(nn.Dense(384)(y))
            x = x + nn.Dense(96)(y)
        x = nn.LayerNorm()(x)
        return nn.Dense(10)(x.mean(axis=1))


class Lstm(nn.Module):
    """Two recurrent layers, which read an image's 32 rows in turn."""

    @nn.compact
    def __call__(self, x: jax.Array, train: bool = False) -> jax.Array:
        x = x.reshape(*x.shape[:2], -1)
        for _ in range(2):
            x = nn.RNN(nn.OptimizedLSTMCell(256))(x)
        return nn.Dense(10)(x[:, -1])


MODELS: dict[str, type[nn.Module]] = {
    "cnn": Cnn,
    "cnn5x5": Cnn5x5,
    "resnet8": ResNet8,
    "transformer": Transformer,
    "lstm": Lstm,
}
