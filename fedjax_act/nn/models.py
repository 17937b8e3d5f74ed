"""The models that `--model` names."""

from collections.abc import Callable
from functools import partial
from typing import Any

from fedjax_act.nn.convnet import DEPTHS, ConvNet

# Each takes `classes`, `act`, `dtype` and, unless its own will do, `width`.
MODELS: dict[str, Callable[..., Any]] = {
    f"convnet{depth}": partial(ConvNet, depth=depth) for depth in DEPTHS
}
