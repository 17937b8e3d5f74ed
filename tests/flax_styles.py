"""The ways in which Flax's guides and public repositories write a classifier."""

from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import nnx

import fedjax_act as fa


def body(x, train, classes=3):
    x = nn.BatchNorm(use_running_average=not train, momentum=0.5)(nn.Conv(4, (3, 3))(x))
    x = nn.Dropout(0.2, deterministic=not train)(nn.relu(x))
    return nn.Dense(classes)(x.reshape(len(x), -1))


class TrainingField(nn.Module):
    training: bool = False

    @nn.compact
    def __call__(self, x):
        return body(x, self.training)


class RequiredField(nn.Module):
    train: bool

    @nn.compact
    def __call__(self, x):
        return body(x, self.train)


class Merged(nn.Module):
    deterministic: bool | None = True

    @nn.compact
    def __call__(self, x, deterministic=None):
        return body(x, not nn.merge_param("deterministic", self.deterministic, deterministic))


class Inference(nn.Module):
    @nn.compact
    def __call__(self, x, *, inference):
        return body(x, not inference)


def sequential():
    flatten = partial(jax.lax.collapse, start_dimension=1)
    layers = [nn.Conv(4, (3, 3)), nn.BatchNorm(momentum=0.5), nn.relu, nn.Dropout(0.2)]
    return nn.Sequential([*layers, flatten, nn.Dense(3)])


class Block(nn.Module):
    train: bool

    @nn.compact
    def __call__(self, x, _=None):
        y = nn.BatchNorm(use_running_average=not self.train, momentum=0.5)(nn.Conv(4, (3, 3))(x))
        if self.train:
            y *= jax.random.bernoulli(self.make_rng("drop_path"), 0.8, (len(x), 1, 1, 1)) / 0.8
        return x + nn.relu(y), None


class Lifted(nn.Module):
    lift: str = "none"

    @nn.compact
    def __call__(self, x, train=False):
        axes, split = {"params": 0, "batch_stats": 0}, {"params": True, "drop_path": True}
        scan = partial(nn.scan, variable_axes=axes, split_rngs=split, length=2)
        lift = {"none": lambda kind: kind, "remat": nn.remat, "scan": scan, "jit": nn.jit}
        x, _ = lift[self.lift](Block)(train)(nn.Conv(4, (1, 1))(x), None)
        return nn.Dense(3)(x.reshape(len(x), -1))


DropPath, Remat, Scanned, Jitted = map(Lifted, ("none", "remat", "scan", "jit"))


class Annotated(nn.Module):
    @nn.compact
    def __call__(self, x, train=False):
        init = nn.with_partitioning(nn.initializers.lecun_normal(), (None, "model"))
        x = nn.Dense(4, kernel_init=init)(x) + self.variable("constants", "c", jnp.ones, ()).value
        self.sow("intermediates", "first", x)
        return body(self.perturb("probe", x), train)


class CNN(nnx.Module):
    def __init__(self, classes=3, *, rngs):
        self.layers = nnx.List([nnx.Conv(1, 4, (3, 3), rngs=rngs)])
        self.norm = nnx.BatchNorm(4, momentum=0.5, rngs=rngs)
        self.dropout = nnx.Dropout(0.2, rngs=rngs)
        self.head = nnx.Linear(36, classes, rngs=rngs)

    def __call__(self, x):
        x = self.dropout(nnx.relu(self.norm(self.layers[0](x))))
        return self.head(x.reshape(len(x), -1))


def bridged():
    return nnx.bridge.to_linen(CNN)


def nnx_instance():
    return CNN(rngs=nnx.Rngs(1))


class KeyedCall(CNN):
    def __init__(self, rngs):
        super().__init__(rngs=rngs)
        self.dropout = nnx.Dropout(0.2)

    def __call__(self, x, rngs):
        x = self.dropout(nnx.relu(self.norm(self.layers[0](x))), rngs=rngs)
        return self.head(x.reshape(len(x), -1))


class ScannedNNX(nnx.Module):
    def __init__(self, in_features, rngs):
        @nnx.split_rngs(splits=2)
        @nnx.vmap
        def make(rngs):
            norm = nnx.BatchNorm(9, momentum=0.5, rngs=rngs)
            return nnx.Sequential(nnx.Linear(9, 9, rngs=rngs), norm, nnx.Dropout(0.1, rngs=rngs))

        self.blocks, self.head = make(rngs), nnx.Linear(in_features, 3, rngs=rngs)

    def __call__(self, x):
        through = nnx.scan(lambda x, block: x + block(x), out_axes=nnx.Carry)
        return self.head(through(x.reshape(len(x), -1), self.blocks))


class Twin(nn.Module):
    classes: int
    act: callable
    norm: callable

    @nn.compact
    def __call__(self, x, train=False):
        x = nn.Conv(4, (3, 3), name="conv")(x)
        x = nn.BatchNorm(use_running_average=not train, name="bn")(x)
        x = self.norm(name="second")(x) if self.norm else x
        x = nn.Dropout(0.2, deterministic=not train, name="dropout")(self.act(x))
        return nn.Dense(self.classes, name="head")(x.reshape(len(x), -1))


class TwinNNX(nnx.Module):
    def __init__(self, classes, act, norm, in_channels, rngs):
        self.conv, self.act = nnx.Conv(in_channels, 4, (3, 3), rngs=rngs), act
        self.bn, self.second = nnx.BatchNorm(4, rngs=rngs), norm(4, rngs=rngs) if norm else None
        self.dropout, self.head = nnx.Dropout(0.2, rngs=rngs), nnx.Linear(36, classes, rngs=rngs)

    def __call__(self, x):
        x = self.bn(self.conv(x))
        x = self.dropout(self.act(self.second(x) if self.second else x))
        return self.head(x.reshape(len(x), -1))


class Odd(nn.Module):
    fault: str

    @nn.compact
    def __call__(self, x, learning=False):
        x = nn.Dense(8)(x.reshape(len(x), -1))
        layer = {
            "still": lambda x: nn.BatchNorm(use_running_average=not learning)(x),
            "always training": lambda x: nn.BatchNorm(use_running_average=False)(x),
            "no dropout": lambda x: nn.Dropout(0.5, deterministic=not learning)(x),
            "always dropout": lambda x: nn.Dropout(0.5, deterministic=False)(x),
            "pooled": lambda x: x - x.mean(0, keepdims=True),
            "grows": lambda x: self.sow("losses", "size", x.sum()) * x,
        }.get(self.fault, jnp.tanh)
        last = {"softmax": nn.softmax, "sigmoid": nn.sigmoid, "log": nn.log_softmax}
        return last.get(self.fault, jnp.asarray)(nn.Dense(3)(layer(x)))


class OwnBatchNorm(nn.Module):
    @nn.compact
    def __call__(self, x, train=False):
        x = nn.Dense(3)(x.reshape(len(x), -1))
        return x - x.mean(0, keepdims=True) if train else x


class BiasOnly(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.GroupNorm(2, use_scale=False)(fa.Conv(4, (3, 3))(x))
        return nn.Dense(3)(x.reshape(len(x), -1)) + self.param(
            "bias", nn.initializers.zeros, (1, 3)
        )
