"""A multilayer perceptron, for rows of features."""

import jax

from fedjax_act.errors import check_whole
from fedjax_act.nn.models.network import Network, NormalizedConv


class MLP(Network, kw_only=True):
    """A classifier of linear layers, by default the "2NN" of McMahan et al. (2017).

    It maps [samples, features] to logits, [samples, classes]. Images are flattened first. Weights
    and biases start as in PyTorch.

    Attributes:
        classes: The number of logits.
        act: The activation, any function of an array. The default is ReLU.
        norm: Makes the layer after each hidden layer; see `normalization`. The default is None.
        width: The units of each hidden layer, by default 200.
        dtype: The dtype of the computation. Parameters, statistics and logits stay float32.
        depth: The number of hidden layers, by default 2. With 0 this is logistic regression.
    """

    width: int = 200
    depth: int = 2

    def __post_init__(self) -> None:
        check_whole("depth", self.depth, least=0)
        super().__post_init__()

    def features(self, x: jax.Array, conv: NormalizedConv) -> jax.Array:
        x = x.reshape(x.shape[0], -1)
        for layer in range(1, self.depth + 1):
            x = self.activate(f"dense{layer}", conv(f"dense{layer}", x, self.width))
        return x
