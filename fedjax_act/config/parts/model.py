"""The model: its architecture, its activation, and the weights that it starts from."""

import inspect
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import nnx

from fedjax_act.config import checks
from fedjax_act.config.arguments import Arguments, check_arguments, check_taken, parameters_of
from fedjax_act.config.form import Form
from fedjax_act.config.options import AllOptions, Role, Values, choice, choice_or_own, option
from fedjax_act.config.parts.norm import build_norm
from fedjax_act.config.user_code import UserCode
from fedjax_act.data.strata import TOKENS
from fedjax_act.errors import InputError
from fedjax_act.nn.activations import ACTIVATIONS, Activation, exact_gelu
from fedjax_act.nn.models.registry import MODELS, can_choose
from fedjax_act.nn.models.resnet import ResNet
from fedjax_act.nn.modes import mode_values
from fedjax_act.nn.nnx import FromNNX, as_linen
from fedjax_act.nn.norms import NORMS, standardizes_weights
from fedjax_act.nn.standardized_weights import WeightStandardized

# Gets what a run offers to every model, under the keys of `_SPELLINGS`.
_Factory: TypeAlias = Callable[[dict[str, Any]], nn.Module]
# What a user's model may call each thing that it is offered.
_SPELLINGS = {
    "classes": ("classes", "num_classes", "n_classes"),
    "act": ("act", "activation", "act_fn", "activation_fn"),
    "norm": ("norm",),
    "width": ("width",),
    "dtype": ("dtype",),
    "vocabulary": ("vocabulary", "vocab_size"),
    "each_token": ("each_token",),
}
_SOURCES = {
    "classes": "the data",
    "dtype": "--precision",
    "vocabulary": "the tokeniser",
    "each_token": "--task",
}


def _is_resnet(config: AllOptions) -> bool:
    return config.model in MODELS and issubclass(MODELS[config.model].family, ResNet)


def _takes_act(config: AllOptions) -> bool:
    return can_choose("act", config.model)


def _usual_width(config: AllOptions) -> int | None:
    return MODELS[config.model].family.width if config.model in MODELS else None


@dataclass(frozen=True, kw_only=True)
class ModelOptions:
    HEADING = "Model"

    act: str = choice_or_own("relu", ACTIVATIONS, "The activation", acts=_takes_act)
    model: str = choice_or_own("convnet4", MODELS, "The network")
    model_args: Arguments = option(
        Arguments(), check_arguments, "Further arguments of the model, as NAME=VALUE."
    )
    width: int | None = option(
        None,
        checks.whole(),
        "The number of filters or units in the first layer. Left out: the model's own.",
        acts=lambda config: can_choose("width", config.model),
        follows=_usual_width,
    )
    gelu: str = choice(
        "tanh",
        ("tanh", "erf"),
        "GeLU's form",
        acts=lambda config: config.act == "gelu" and _takes_act(config),
    )
    resnet_act: str = choice(
        "everywhere",
        ("everywhere", "stem"),
        "Where a ResNet uses --act, with ReLU elsewhere",
        acts=lambda config: _is_resnet(config) and config.act != "relu",
    )
    init: str | None = option(
        None,
        checks.path,
        "Start from these weights: a run's folder, a .safetensors file or hf:REPO.",
        Role.HOST,
    )
    freeze: tuple[str, ...] = option(
        (), checks.patterns, "Layers that do not train, as in conv1 'layer1*'. '!head' thaws one."
    )


@dataclass(frozen=True)
class Model:
    """The network of a run, before it has the values that are traced.

    Attributes:
        build: Gets those values and, if the network is to train, the number of rounds done.
        may_mix_samples: Whether layers other than the normalisation may tie a batch together.
    """

    build: Callable[[Values, jax.Array | None], nn.Module]
    may_mix_samples: bool


def resolve_model(config: AllOptions, form: Form, code: UserCode) -> Model:
    is_built_in = config.model in MODELS
    factory = _built_in(config) if is_built_in else _users(config, form, code)
    act = resolve_activation(config, code)

    def build(values: Values, rounds_done: jax.Array | None) -> nn.Module:
        offered = {
            "classes": form.outputs,
            "act": act,
            "norm": build_norm(config, values, rounds_done),
            "dtype": jnp.dtype(config.precision),
        }
        if config.width is not None:
            offered["width"] = config.width
        if form.vocabulary:
            offered |= {"vocabulary": form.vocabulary, "each_token": form.labels == TOKENS}
        return factory(offered)

    return Model(build, may_mix_samples=not is_built_in or form.vocabulary > 0)


def resolve_activation(config: ModelOptions, code: UserCode) -> Activation:
    if config.act == "gelu" and config.gelu == "erf":
        return exact_gelu
    if config.act in ACTIVATIONS:
        return ACTIVATIONS[config.act]
    found = code.find("act", config.act)
    if isinstance(found, type) and issubclass(found, nn.Module):
        return lambda x: found()(x)  # Each layer gets parameters of its own.
    return found


def check_samples_fit(config: AllOptions, form: Form) -> None:
    """Refuses samples that a built-in model cannot take."""
    if config.model not in MODELS:
        return
    shape, side = form.shape, MODELS[config.model].smallest_side
    if form.vocabulary and not MODELS[config.model].reads_text:
        raise InputError(
            f"{config.dataset} holds text, which --model={config.model} cannot read. Use "
            "--model=transformer, lstm or bert."
        )
    if MODELS[config.model].reads_text and not form.vocabulary:
        raise InputError(
            f"--model={config.model} reads text, and {config.dataset} has none. Name a table's "
            "--text-column, or choose another model."
        )
    if side and len(shape) == 1:
        raise InputError(
            f"--model={config.model} needs images, and {config.dataset} has rows of "
            f"{shape[0]:,} features. Use --model=mlp or linear, or save images with their two "
            "sides."
        )
    if min(shape[:2]) < side:
        raise InputError(
            f"--model={config.model} needs images of at least {side}x{side}, not "
            f"{shape[0]}x{shape[1]}. Resize them, as --image-size={2 * side} does."
        )


def offers_taken(reference: str, code: UserCode) -> dict[str, str]:
    """Returns a user's model's own name for each of the things that it takes from a run."""
    parameters = code.parameters("model", reference)
    return {
        ours: name for ours, names in _SPELLINGS.items() for name in names if name in parameters
    }


def _built_in(config: AllOptions) -> _Factory:
    architecture = MODELS[config.model]

    def make(offered: dict[str, Any]) -> nn.Module:
        if config.model_args:
            parameters = parameters_of(architecture.family)
            parameters.pop("block_act", None)  # It is a function, which --resnet-act chooses.
            _check_arguments(config, parameters, offered)
        if _is_resnet(config) and config.resnet_act == "stem":
            offered = offered | {"block_act": jax.nn.relu}
        return architecture.family(**offered | architecture.arguments | config.model_args)

    return make


def _users(config: AllOptions, form: Form, code: UserCode) -> _Factory:
    names = offers_taken(config.model, code)
    parameters = code.parameters("model", config.model)
    needed = {name for name, each in parameters.items() if each.default is each.empty}
    # NNX's layers need the size of their input when they are made.
    sizes = {
        **dict.fromkeys(("in_channels", "input_channels"), form.shape[-1]),
        **dict.fromkeys(("in_features", "din"), math.prod(form.shape)),
        "input_shape": form.shape,
    }
    required = {name: size for name, size in sizes.items() if name in needed}
    required |= dict.fromkeys(mode_values(needed, train=False), False)  # Each call sets the mode.

    def make(offered: dict[str, Any]) -> nn.Module:
        taken = {names[name]: value for name, value in offered.items() if name in names}
        _check_arguments(config, parameters, taken)
        given = required | taken | config.model_args
        if "rngs" in parameters:
            model = _from_nnx(code.find("model", config.model), given)
        else:
            kinds = nn.Module | nnx.Module
            model = as_linen(code.make("model", config.model, given, kinds, "Flax module"))
        if standardizes_weights(NORMS[config.norm or "none"]):
            return WeightStandardized(model)
        return model

    return make


def _from_nnx(factory: Callable[..., nnx.Module], given: dict[str, Any]) -> nn.Module:
    norm = given.get("norm")
    if norm:  # NNX makes a layer as `norm(features, rngs=rngs)`.
        given = given | {"norm": lambda *features, **rngs: nnx.bridge.ToNNX(norm())}
    return FromNNX(lambda rngs: factory(**given, rngs=rngs))


def _check_arguments(
    config: ModelOptions, parameters: Mapping[str, inspect.Parameter], offered: dict[str, Any]
) -> None:
    for ours, names in _SPELLINGS.items():
        for name in names:
            if name in config.model_args and name in offered:
                source = _SOURCES.get(ours, f"--{ours}")
                raise InputError(
                    f"--model-args: {config.model} gets {name} from {source}. Leave it out here."
                )
    free = {name: each for name, each in parameters.items() if name not in offered}
    check_taken("--model-args", config.model_args, free, config.model)
