"""The models that `--model` names."""

from typing import NamedTuple

from fedjax_act.nn.models.bert import BERT
from fedjax_act.nn.models.cnn import CNN
from fedjax_act.nn.models.convnet import DEPTHS, ConvNet
from fedjax_act.nn.models.lenet import SMALLEST_SIDE, LeNet
from fedjax_act.nn.models.linear import Linear
from fedjax_act.nn.models.lstm import LSTM
from fedjax_act.nn.models.mlp import MLP
from fedjax_act.nn.models.mobilenet import MobileNetV2
from fedjax_act.nn.models.network import Network
from fedjax_act.nn.models.resnet import ResNet
from fedjax_act.nn.models.resnet18 import IMAGENET_SCALING, ResNet18
from fedjax_act.nn.models.text import TextNetwork
from fedjax_act.nn.models.transformer import Transformer
from fedjax_act.nn.models.vgg import VGG16
from fedjax_act.nn.norms import NORMS


class Architecture(NamedTuple):
    family: type[Network]
    arguments: dict[str, int]
    smallest_side: int = 1  # of its images; 0 if it also takes rows of features
    scaling: tuple[tuple[float, ...], ...] | None = None  # of its input, in place of the data's
    fixed: tuple[str, ...] = ()  # those of "act", "norm" and "width" that do not act on it

    @property
    def reads_text(self) -> bool:
        return issubclass(self.family, TextNetwork)

    @property
    def own_norm(self) -> str:
        return next(name for name, norm in NORMS.items() if norm is self.family.norm)


MODELS = {
    **{f"convnet{depth}": Architecture(ConvNet, {"depth": depth}) for depth in DEPTHS},
    **{f"resnet{depth}": Architecture(ResNet, {"depth": depth}) for depth in (20, 32, 44)},
    "resnet18": Architecture(ResNet18, {}, scaling=IMAGENET_SCALING),
    "mobilenetv2": Architecture(MobileNetV2, {}),
    "vgg16": Architecture(VGG16, {}),
    "lenet": Architecture(LeNet, {}, SMALLEST_SIDE),
    "cnn": Architecture(CNN, {}, SMALLEST_SIDE),
    "mlp": Architecture(MLP, {}, 0),
    "linear": Architecture(Linear, {}, 0, fixed=("act", "norm", "width")),
    "lstm": Architecture(LSTM, {}, 0, fixed=("act", "norm")),
    "transformer": Architecture(Transformer, {}, 0),
    "bert": Architecture(BERT, {}, 0, fixed=("norm",)),
}


def can_choose(option: str, model: str) -> bool:
    """Returns whether "act", "norm" or "width" can act on the named model."""
    return model not in MODELS or option not in MODELS[model].fixed
