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
from fedjax_act.errors import InputError
from fedjax_act.nn.models.registry import MODELS

_PN_CLIP_NORM = 2.0
# What an option that is None becomes. In order: each may use those before it.
FOLLOWERS: dict[str, Callable[[Config], Any]] = {
    "width": lambda config: MODELS[config.model].family.width if config.model in MODELS else None,
    "norm": lambda config: MODELS[config.model].own_norm if config.model in MODELS else None,
    "clip_norm": lambda config: config.norm and (_PN_CLIP_NORM if config.uses_pn else 0.0),
    "server_lr": lambda config: config.method.server_lr,
    "dp_clip": lambda config: 1.0 if config.is_private else None,
}


def settle(config: Config, dataset: Dataset, code: UserCode) -> Config:
    """The config as its run records it. Nothing changes an option after this."""
    image, classes = dataset.train["x"].shape[1:], len(dataset.class_names)
    code.checksums(config)
    config = _settle_input(config, image)
    if is_reference(config.act):
        code.remembered(check_activation, config.act)
    if is_reference(config.model):
        config = settle_user_model(config, image, classes, code)
    if is_reference(config.algorithm):
        parameters = code.parameters("algorithm", config.algorithm)
        config = replace(config, algorithm_args=with_defaults(config.algorithm_args, parameters))
    return settle_stages(_settle_clients(resolve(config), dataset, code), classes, code)


def resolve(config: Config) -> Config:
    """The part of `settle` that needs no data and imports no code, so a report can use it."""
    for name, follow in FOLLOWERS.items():
        if getattr(config, name) is None:
            config = replace(config, **{name: follow(config)})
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
    if config.crop_padding >= min(height, width):
        raise InputError(
            f"--crop-padding is {config.crop_padding}, which can crop a {height}x{width} image "
            f"away whole. Use --crop-padding={min(height, width) - 1} or less."
        )
    return config
