"""The benchmark's models in plain PyTorch, with their parameters in the order in which they run."""

import itertools
import math
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import nn

Act = Callable[[], nn.Module]


class Apply(nn.Module):
    def __init__(self, function: Callable[[torch.Tensor], torch.Tensor]) -> None:
        super().__init__()
        self.function = function

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.function(x)


class Residual(nn.Sequential):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y = super().forward(x)
        if extra := y.shape[1] - x.shape[1]:
            x = nn.functional.pad(x[:, :, ::2, ::2], (0, 0, 0, 0, extra // 2, extra - extra // 2))
        return x + y


class Projected(nn.Module):
    """A residual block whose shortcut has layers of its own, or none."""

    def __init__(self, branch: list[nn.Module], shortcut: list[nn.Module]) -> None:
        super().__init__()
        self.branch, self.shortcut = nn.Sequential(*branch), nn.Sequential(*shortcut)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.branch(x) + self.shortcut(x)


class Positions(nn.Module):
    def __init__(self, tokens: int, width: int) -> None:
        super().__init__()
        self.table = nn.Parameter(0.02 * torch.randn(tokens, width))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + self.table


class Attention(nn.Module):
    """Self-attention with one product for queries, keys and values, and PyTorch's fused kernel."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.inputs, self.output = nn.Linear(width, 3 * width), nn.Linear(width, width)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        query, key, value = self.inputs(x).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = nn.functional.scaled_dot_product_attention(query, key, value)
        return self.output(attended.transpose(1, 2).flatten(2))


def build(model: str, act: str, width: int | None) -> nn.Sequential:
    built_in = convnet4, resnet20, vgg16, mobilenetv2, resnet18, mlp, lenet
    family = {f.__name__: f for f in (*built_in, cnn, cnn5x5, resnet8, transformer, lstm)}[model]
    acts = {"tanh": nn.Tanh, "hardtanh": nn.Hardtanh, "relu": lambda: nn.ReLU(inplace=True)}
    return nn.Sequential(*(family(acts[act], width) if width else family(acts[act])))


def flax_views(module: nn.Module) -> Iterator[torch.Tensor]:
    """Yields views of the parameters, with the order and the axes that Flax gives them."""
    if isinstance(module, Attention):
        weights, biases = module.inputs.weight.chunk(3), module.inputs.bias.chunk(3)
        for weight, bias in zip(weights, biases, strict=True):
            yield from (weight.T, bias)
        yield from flax_views(module.output)
    elif isinstance(module, nn.LSTM):
        by_name = (1, 2, 0, 3)  # PyTorch has the gates i, f, g and o, and Flax sorts them.
        for from_input, from_state, _, bias in module.all_weights:
            for gate in by_name:
                yield from (bias.chunk(4)[gate], from_state.chunk(4)[gate].T)
            yield from (from_input.chunk(4)[gate].T for gate in by_name)
    elif isinstance(module, nn.Conv2d | nn.Linear):
        yield module.weight.permute(*range(2, module.weight.ndim), 1, 0)
        if module.bias is not None:
            yield module.bias
    else:
        yield from module.parameters(recurse=False)
        for child in module.children():
            yield from flax_views(child)


def convnet4(act: Act, width: int = 64) -> list[nn.Module]:
    layers = []
    for inputs, outputs in itertools.pairwise((3, width, width, 2 * width, 2 * width)):
        layers += [nn.Conv2d(inputs, outputs, 3, padding=1), act()]
    return [*layers, nn.MaxPool2d(2), _flatten(), nn.Linear(16 * 16 * 2 * width, 10)]


def cnn(act: Act) -> list[nn.Module]:
    features = [nn.Conv2d(3, 32, 3), act(), nn.Conv2d(32, 64, 3), act(), nn.MaxPool2d(2)]
    hidden = [nn.Dropout(0.25), _flatten(), nn.Linear(14 * 14 * 64, 128), act()]
    return [*features, *hidden, nn.Dropout(0.5), nn.Linear(128, 10)]


def resnet20(act: Act, width: int = 16) -> list[nn.Module]:
    layers = [*_conv(3, width), act()]
    for inputs, outputs in itertools.pairwise([width] * 4 + [2 * width] * 3 + [4 * width] * 3):
        first = _conv(inputs, outputs, stride=outputs // inputs)
        layers += [Residual(*first, act(), *_conv(outputs, outputs)), act()]
    return layers + _head(4 * width)


def vgg16(act: Act, width: int = 64) -> list[nn.Module]:
    layers, inputs = [], 3
    for number, multiple in enumerate((1, 1, 2, 2, 4, 4, 4, 8, 8, 8, 8, 8, 8), start=1):
        layers += [*_conv(inputs, multiple * width, bias=True), act()]
        layers += [nn.MaxPool2d(2)] * (number in (2, 4, 7, 10, 13))
        inputs = multiple * width
    return layers + _head(inputs)


def mobilenetv2(act: Act, width: int = 32) -> list[nn.Module]:
    standard = [16] + [24] * 2 + [32] * 3 + [64] * 4 + [96] * 3 + [160] * 3 + [320, 1280]
    *blocks, last = [math.ceil(features * width / 32) for features in standard]
    layers = [*_conv(3, width), act()]
    for number, (inputs, outputs) in enumerate(itertools.pairwise([width, *blocks])):
        hidden = 6 * inputs if number else inputs
        block = [*_conv(inputs, hidden, 1), act()] if number else []
        block += [*_conv(hidden, hidden, stride=1 + (number in (3, 6, 13)), groups=hidden), act()]
        block += _conv(hidden, outputs, 1)
        layers += [Residual(*block)] if inputs == outputs else block
    return [*layers, *_conv(blocks[-1], last, 1), act(), *_head(last)]


def resnet18(act: Act, width: int = 64) -> list[nn.Module]:
    """Returns the form with GroupNorm."""
    conv = partial(_conv, norm=partial(nn.GroupNorm, 4))
    layers = [*conv(3, width, 7, 2), act(), nn.MaxPool2d(3, 2, padding=1)]
    multiples = 1, 1, 1, 2, 2, 4, 4, 8, 8
    for inputs, outputs in itertools.pairwise(width * each for each in multiples):
        stride = outputs // inputs
        branch = [*conv(inputs, outputs, stride=stride), act(), *conv(outputs, outputs)]
        layers += [Projected(branch, conv(inputs, outputs, 1, 2) if stride > 1 else []), act()]
    return layers + _head(8 * width)


def mlp(act: Act, width: int = 200) -> list[nn.Module]:
    return [_flatten(), *_dense(act, 32 * 32 * 3, width, width)]


def lenet(act: Act) -> list[nn.Module]:
    return [*_pooled_5x5(act, 6, 16), *_dense(act, 5 * 5 * 16, 120, 84)]


def cnn5x5(act: Act) -> list[nn.Module]:
    return [*_pooled_5x5(act, 32, 64), *_dense(act, 5 * 5 * 64, 512)]


def resnet8(act: Act) -> list[nn.Module]:
    layers = [*_conv(3, 32), act()]
    layers += [Residual(*_conv(32, 32), act(), *_conv(32, 32)), act()]
    for inputs, outputs in ((32, 64), (64, 128)):
        # At stride 2, Flax's "SAME" pads only below and on the right.
        halving = nn.ZeroPad2d((0, 1, 0, 1)), nn.Conv2d(inputs, outputs, 3, 2, bias=False)
        branch = [*halving, nn.BatchNorm2d(outputs), act(), *_conv(outputs, outputs)]
        layers += [Projected(branch, _conv(inputs, outputs, 1, 2)), act()]
    return layers + _head(128)


def transformer(_: Act) -> list[nn.Module]:
    norm = partial(nn.LayerNorm, 96, eps=1e-6)
    tokens = Apply(lambda x: x.flatten(2).transpose(1, 2).contiguous())
    layers = [nn.Conv2d(3, 96, 4, stride=4), tokens, Positions(64, 96)]
    for _layer in range(4):
        layers += [Residual(norm(), Attention(96, heads=4))]
        layers += [Residual(norm(), nn.Linear(96, 384), nn.GELU("tanh"), nn.Linear(384, 96))]
    return [*layers, norm(), Apply(lambda x: x.mean(1)), nn.Linear(96, 10)]


def lstm(_: Act) -> list[nn.Module]:
    recurrent = nn.LSTM(96, 256, num_layers=2, batch_first=True)
    for bias in (recurrent.bias_ih_l0, recurrent.bias_ih_l1):  # Flax's gates have only one bias.
        bias.requires_grad_(False).zero_()
    rows = Apply(lambda x: x.permute(0, 2, 3, 1).flatten(2))
    return [rows, recurrent, Apply(lambda outputs: outputs[0][:, -1]), nn.Linear(256, 10)]


def _conv(
    inputs: int,
    outputs: int,
    size: int = 3,
    stride: int = 1,
    groups: int = 1,
    bias: bool = False,
    norm: Callable[[int], nn.Module] = nn.BatchNorm2d,
) -> list[nn.Module]:
    conv = nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups, bias=bias)
    return [conv, norm(outputs)]


def _pooled_5x5(act: Act, *widths: int) -> list[nn.Module]:
    layers = []
    for inputs, outputs in itertools.pairwise((3, *widths)):
        layers += [nn.Conv2d(inputs, outputs, 5), act(), nn.MaxPool2d(2)]
    return [*layers, _flatten()]


def _dense(act: Act, *widths: int) -> list[nn.Module]:
    layers = []
    for inputs, outputs in itertools.pairwise(widths):
        layers += [nn.Linear(inputs, outputs), act()]
    return [*layers, nn.Linear(widths[-1], 10)]


def _flatten() -> nn.Module:
    return Apply(lambda x: x.permute(0, 2, 3, 1).flatten(1))


def _head(features: int) -> list[nn.Module]:
    return [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(features, 10)]
