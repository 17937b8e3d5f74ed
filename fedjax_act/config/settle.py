"""Settling the options that follow from others, from the data and from the user's code."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from fedjax_act.config.arguments import with_defaults
from fedjax_act.config.model_check import check_activation, settle_user_model
from fedjax_act.config.options import Config
from fedjax_act.config.partitions import PARTITIONS
from fedjax_act.config.stages import settle_stages
from fedjax_act.config.user_code import UserCode, is_reference
from fedjax_act.data.dataset import Dataset
from fedjax_act.data.sources.registry import is_cifar
from fedjax_act.errors import InputError
from fedjax_act.nn.models.registry import MODELS

_PN_CLIP_NORM = 2.0
# What an option that is None becomes. The others may use the normalisation.
FOLLOWERS: dict[str, Callable[[Config], Any]] = {
    "width": lambda config: MODELS[config.model].family.width if config.model in MODELS else None,
    "norm": lambda config: MODELS[config.model].own_norm if config.model in MODELS else None,
    "clip_norm": lambda config: config.norm and (_PN_CLIP_NORM if config.uses_pn else 0.0),
    "server_lr": lambda config: config.method.server_lr,
    "dp_clip": lambda config: 1.0 if config.dp_noise and not config.dp_epsilon else None,
    "crop_padding": lambda config: 4 if is_cifar(config.dataset) else 0,
    "flip": lambda config: is_cifar(config.dataset),
    # One image says nothing of the population, so the projected form has nothing to work with.
    "pn_form": lambda config: (
        "scaled" if config.uses_pn and config.batch_size == 1 else "projected"
    ),
    "noise_draw": lambda config: "image" if config.norm == "npn" else "batch",
}


def settle(config: Config, dataset: Dataset, code: UserCode) -> Config:
    """The config as its run records it. Nothing changes an option after this."""
    image, classes = dataset.train["x"].shape[1:], len(dataset.class_names)
    code.checksums(config)
    config = _settle_input(resolve(config), image)
    if is_reference(config.act):
        code.remembered(check_activation, config.act)
    if is_reference(config.model):
        config = settle_user_model(config, image, classes, code)
    if is_reference(config.algorithm):
        parameters = code.parameters("algorithm", config.algorithm)
        config = replace(config, algorithm_args=with_defaults(config.algorithm_args, parameters))
    config = _settle_clients(resolve(config), dataset, code)
    _check_scaling(config, image)
    return settle_stages(config, classes, code)


def resolve(config: Config) -> Config:
    """The part of `settle` that needs no data and imports no code, so a report can use it."""
    for names in (["norm"], FOLLOWERS):
        if found := {n: FOLLOWERS[n](config) for n in names if getattr(config, n) is None}:
            config = replace(config, **found)
    if config.norm == "fixbn" and config.fixbn_round is None:
        # It is no follower, so a run that is given more rounds keeps it.
        config = replace(config, fixbn_round=math.ceil(config.rounds / 2))
    arguments = with_defaults(config.algorithm_args, config.method.parameters)
    if arguments != config.algorithm_args:
        config = replace(config, algorithm_args=arguments)
    if config.method.centralized:
        config = replace(config, partition="dirichlet")  # With one client, it gives all the data.
        return replace(config, clients=1, participation=1, server_lr=1, keep_momentum=True)
    return config


def _settle_clients(config: Config, dataset: Dataset, code: UserCode) -> Config:
    """With the data's own number of clients, where it has them. Refuses an impossible split."""
    if config.reads_privately and "client" in dataset.train and not config.has_natural_clients:
        cause = "--algorithm=centralized" if config.method.centralized else "--partition"
        raise InputError(
            f"{config.dataset} names its clients, and {cause} would mix their samples, so epsilon "
            "would cover none of them. Leave that out."
        )
    if config.has_split_file:
        return replace(
            config, clients=len(code.split_file(config.partition).clients(dataset).sizes)
        )
    if config.has_natural_clients:
        if "client" not in dataset.train:
            raise InputError(
                f"--partition={config.partition} needs a client_id for each image, and "
                f"{config.dataset} has none. Add that array to an .npz, name a table's "
                "--client-column, or choose another --partition."
            )
        return replace(config, clients=int(dataset.train["client"].max()) + 1)
    if config.clients * config.min_client_size > (images := len(dataset.train["y"])):
        each = f" of {config.min_client_size} images each" * (config.min_client_size > 1)
        raise InputError(
            f"--clients is {config.clients}{each}, but {config.dataset} has only {images} "
            f"training images. Use --clients={images // config.min_client_size} or fewer."
        )
    PARTITIONS[config.partition].check(config, dataset)
    return config


def _check_scaling(config: Config, shape: tuple[int, ...]) -> None:
    if not config.standardize:
        return
    if config.input_mean:
        *sides, channels = shape
        is_grey = bool(sides) and channels == 1  # It is taken as equal channels.
        if len(config.input_mean) not in (1, channels) and not is_grey:
            raise InputError(
                f"--input-mean has {len(config.input_mean)} values, and the samples of "
                f"{config.dataset} have {channels} channels or features. Give one for each."
            )
    elif config.reads_privately and len(shape) == 1 and not config.input_range:
        raise InputError(
            "A private run may not measure its features, since their mean and deviation are "
            "exported. Give --input-range=LOW,HIGH from what you know of them, or such a pair for "
            "each. If they are scaled already, add --no-standardize."
        )


def _settle_input(config: Config, shape: tuple[int, ...]) -> Config:
    """Refuses samples that the model or the augmentation cannot take."""
    side = MODELS[config.model].smallest_side if config.model in MODELS else 0
    if len(shape) == 1:
        if side:
            raise InputError(
                f"--model={config.model} needs images, and {config.dataset} has rows of "
                f"{shape[0]:,} features. Use --model=mlp, or save images with their two sides."
            )
        return replace(config, crop_padding=0, flip=False)
    height, width, _ = shape
    if min(height, width) < side:
        raise InputError(
            f"--model={config.model} needs images of at least {side}x{side}, not "
            f"{height}x{width}. Resize them, as --image-size={2 * side} does."
        )
    if (config.crop_padding or 0) >= min(height, width):
        raise InputError(
            f"--crop-padding is {config.crop_padding}, which can crop a {height}x{width} image "
            f"away whole. Use --crop-padding={min(height, width) - 1} or less."
        )
    return config
