"""From a config to the library's model and algorithm."""

from functools import partial
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

from fedjax_act.data.augment import Augment
from fedjax_act.data.dataset import Dataset
from fedjax_act.federated.algorithm import Algorithm
from fedjax_act.federated.classifier import classifier
from fedjax_act.federated.constraints import Constraints, decayed_ascent
from fedjax_act.federated.fedavg import fedavg
from fedjax_act.federated.fedprox import fedprox
from fedjax_act.nn.activations import activation
from fedjax_act.nn.inputs import Standardized
from fedjax_act.nn.models import MODELS
from fedjax_act.nn.norms import GroupNorm, Norm, normalization
from fedjax_act.nn.population import PopulationNorm, decay_mask
from fedjax_act.nn.resnet import ResNet
from fedjax_act.study.config import Config
from fedjax_act.study.device import Tuning

_RELEASED_CIFAR10_DEVIATIONS = (0.2023, 0.1994, 0.2010)


def build_model(config: Config, dataset: Dataset) -> nn.Module:
    family, arguments = MODELS[config.model]
    act = activation(config.act)
    if config.act == "gelu" and config.gelu == "erf":
        act = partial(jax.nn.gelu, approximate=False)
    options: dict[str, Any] = {"width": config.width, **arguments}
    if family is ResNet and config.resnet_act == "stem":
        options["block_act"] = jax.nn.relu
    network = family(
        classes=len(dataset.class_names),
        act=act,
        norm=_norm(config),
        dtype=jnp.dtype(config.precision),
        **options,
    )
    mean, deviation = dataset.channel_statistics()
    if config.deviations == "released-code" and config.dataset == "cifar10":
        deviation = _RELEASED_CIFAR10_DEVIATIONS
    return Standardized(network, mean, deviation)


def learning_rate(config: Config, rounds_done: jax.Array) -> jax.Array:
    decays = (rounds_done >= jnp.array(config.lr_milestones, jnp.int32)).sum()
    return config.lr * config.lr_decay**decays


def build_algorithm(
    config: Config, model: nn.Module, tuning: Tuning, augment: Augment
) -> Algorithm:
    def optimizer(rounds_done: jax.Array) -> optax.GradientTransformation:
        limit = config.clip_norm
        return optax.chain(
            optax.clip_by_global_norm(limit) if limit else optax.identity(),
            optax.add_decayed_weights(config.weight_decay, decay_mask),
            optax.sgd(learning_rate(config, rounds_done), config.momentum or None),
        )

    factory = partial(fedprox, mu=config.prox_mu) if config.algorithm == "fedprox" else fedavg
    return factory(
        classifier(model),
        optimizer,
        batch_size=config.batch_size,
        epochs=config.local_epochs,
        augment=augment,
        constraints=Constraints(
            weight=config.pn_weight,
            rho=config.pn_rho,
            optimizer=decayed_ascent(config.multiplier_lr, config.multiplier_decay),
        ),
        aggregation=config.aggregation,
        server_optimizer=optax.sgd(config.server_lr),
        keep_momentum=config.keep_momentum,
        drop_diverged=config.drop_diverged,
        client_chunk=tuning.client_chunk,
        micro_batch_size=tuning.micro_batch_size,
    )


def _norm(config: Config) -> Norm | None:
    if config.uses_pn:
        return partial(
            PopulationNorm,
            form=config.pn_form,
            noise_variance=config.noise_variance if config.norm == "npn" else 0,
            noise=config.noise,
            noise_mode=config.noise_mode,
        )
    if config.norm == "gn":
        return partial(GroupNorm, groups=config.gn_groups)
    return normalization(str(config.norm))
