"""From a settled config to the pure core's parts: its model, algorithm and clients."""

import math
from functools import partial
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

from fedjax_act.config.arguments import parameters_of
from fedjax_act.config.hyperparameters import Hyperparameters, option_values
from fedjax_act.config.optimizers import OPTIMIZERS, SCHEDULES, warmup_schedule, with_weight_decay
from fedjax_act.config.options import Config
from fedjax_act.config.partitions import PARTITIONS
from fedjax_act.config.stages import build_stages
from fedjax_act.config.user_code import (
    UserCode,
    check_model_arguments,
    is_reference,
    settable_fields,
)
from fedjax_act.data.clients import Clients, about_equal, changed
from fedjax_act.data.dataset import Dataset
from fedjax_act.data.tables import capacity_of, widened
from fedjax_act.federated.algorithm import Algorithm
from fedjax_act.federated.constraints import Constraints, decayed_ascent
from fedjax_act.federated.federate import federate
from fedjax_act.federated.loss import Loss
from fedjax_act.federated.rule import Rule
from fedjax_act.keys import Purpose, derive
from fedjax_act.nn.activations import Activation, activation
from fedjax_act.nn.models.registry import MODELS
from fedjax_act.nn.models.resnet import ResNet
from fedjax_act.nn.norms import NORMS, Norm, standardizes_weights
from fedjax_act.nn.population import PopulationNorm, except_population, population_optimizer
from fedjax_act.nn.standardized_weights import WeightStandardized


def build_network(
    config: Config,
    hyperparameters: Hyperparameters,
    shape: tuple[int, ...],
    classes: int,
    code: UserCode,
    rounds_done: jax.Array | None = None,
) -> nn.Module:
    """`shape` is that of one sample. Only a network that is to train needs `rounds_done`."""
    offered: dict[str, Any] = {
        "classes": classes,
        "act": _activation(config, code),
        "norm": _norm(config, hyperparameters, rounds_done),
        "dtype": jnp.dtype(config.precision),
    }
    if config.width is not None:
        offered["width"] = config.width
    if is_reference(config.model):
        model = code.model(config.model, config.model_args, offered, shape)
        wraps = standardizes_weights(NORMS[config.norm or "none"])
        return WeightStandardized(model) if wraps else model
    family, arguments = MODELS[config.model].family, MODELS[config.model].arguments
    if config.model_args:
        fields = settable_fields(parameters_of(family))
        fields.pop("block_act", None)  # It is a function, which --resnet-act chooses.
        check_model_arguments(config.model_args, fields, offered, config.model)
    if issubclass(family, ResNet) and config.resnet_act == "stem":
        offered["block_act"] = jax.nn.relu
    offered |= arguments | config.model_args
    return family(**offered)


def standardization(config: Config, dataset: Dataset) -> tuple[tuple[float, ...], ...]:
    """Each channel's mean and deviation, for `Standardized`."""
    if not config.standardize:
        return (0.0,), (1.0,)
    if config.input_mean:
        return config.input_mean, config.input_deviation
    scaling = config.model in MODELS and MODELS[config.model].scaling
    if scaling and dataset.train["x"].shape[-1] in (1, len(scaling[0])):
        return scaling
    if dataset.has_features and config.input_range:
        return _even_over(config.input_range)
    if config.reads_privately:
        return _even_over((0.0, 1.0))  # Pixels are stored in that range.
    mean, deviation = dataset.channel_statistics()
    released = config.deviations == "released-code" and config.source.released_deviations
    return mean, released or deviation


def _even_over(ends: tuple[float, ...]) -> tuple[tuple[float, ...], ...]:
    """Returns the means and deviations of values that fill each (low, high) pair evenly."""
    pairs = list(zip(ends[::2], ends[1::2], strict=True))
    means = tuple((low + high) / 2 for low, high in pairs)
    return means, tuple((high - low) / math.sqrt(12) for low, high in pairs)


def build_rule(config: Config, hyperparameters: Hyperparameters, code: UserCode) -> Rule:
    if is_reference(config.algorithm):
        return code.rule(config.algorithm, config.algorithm_args)
    values = option_values(config, hyperparameters)
    return config.method.rule.build(values, **values["algorithm_args"])


def build_algorithm(
    config: Config,
    hyperparameters: Hyperparameters,
    loss: Loss,
    code: UserCode,
    classes: int = 1,
    **options: Any,
) -> Algorithm:
    """`options` are `fedavg`'s that the config leaves open."""
    values = option_values(config, hyperparameters)
    factor = rate_factor(config, hyperparameters)
    knows_rate = not code.is_ready_made(config.optimizer)
    return federate(
        build_rule(config, hyperparameters, code),
        loss,
        lambda done: _client_optimizer(config, values, factor(done), code),
        rate=(lambda done: values["lr"] * factor(done)) if knows_rate else None,
        rate_factor=factor,
        batch_size=config.batch_size,
        epochs=1 if config.local_steps else config.local_epochs,
        local_steps=config.local_steps,
        constraints=Constraints(
            weight=values["pn_weight"],
            rho=values["pn_rho"],
            optimizer=decayed_ascent(values["multiplier_lr"], values["multiplier_decay"]),
        ),
        aggregation=config.aggregation,
        server_optimizer=_server_optimizer(config, values),
        keep_momentum=config.keep_momentum,
        drop_diverged=config.drop_diverged,
        freeze=config.freeze,
        **build_stages(config, values, classes, code) | options,
    )


def rate_factor(config: Config, hyperparameters: Hyperparameters) -> optax.Schedule:
    """From the number of rounds done to the share of `--lr` that the next one gets."""

    def factor(rounds_done: Any) -> Any:
        decay = SCHEDULES[config.lr_schedule].build(option_values(config, hyperparameters))
        return decay(rounds_done) * warmup_schedule(config.warmup_rounds)(rounds_done)

    return factor


def split_clients(config: Config, dataset: Dataset, code: UserCode | None = None) -> Clients:
    if config.has_split_file:
        return (code or UserCode()).split_file(config.partition).clients(dataset)
    partition, key = PARTITIONS[config.partition], jax.random.key(config.seed)
    column = dataset.train["client" if partition.natural else "y"]
    clients = partition.split.build(
        vars(config), derive(key, Purpose.PARTITION), column, clients=config.clients
    )
    if partition.even:
        return clients
    # The largest client varies by seed. Rounded up, most seeds share a compilation.
    largest, batch = capacity_of(clients.table), config.batch_size
    capacity = min(len(column), 2 ** (largest - 1).bit_length())
    if about_equal(clients.hint.mean_size, largest, batch):  # Then padding must add no step.
        capacity = min(capacity, batch * math.ceil(largest / batch))
    return changed(clients, table=widened(clients.table, capacity))


def _activation(config: Config, code: UserCode) -> Activation:
    if is_reference(config.act):
        return code.activation(config.act)
    if config.act == "gelu" and config.gelu == "erf":
        return partial(jax.nn.gelu, approximate=False)
    return activation(config.act)


def _norm(
    config: Config, hyperparameters: Hyperparameters, rounds_done: jax.Array | None
) -> Norm | None:
    if config.uses_pn:
        return partial(
            PopulationNorm,
            form=config.pn_form or PopulationNorm.form,
            noise_variance=hyperparameters["noise_variance"] if config.norm == "npn" else 0,
            noise=config.noise,
            noise_mode=config.noise_mode,
            noise_draw=config.noise_draw or PopulationNorm.noise_draw,
        )
    norm: Any = NORMS[config.norm or "none"]
    if config.norm in ("gn", "gn_ws"):
        return partial(norm, groups=config.gn_groups)
    if config.norm == "fixbn" and rounds_done is not None:
        return partial(norm, frozen=rounds_done >= hyperparameters["fixbn_round"])
    return norm


def _server_optimizer(config: Config, values: dict[str, Any]) -> optax.GradientTransformation:
    if config.method.server is None:
        return optax.sgd(values["server_lr"])
    optimizer = config.method.server.build(values, values["server_lr"])
    # PN's mu and gamma follow statistics, which momentum would overshoot.
    return except_population(optimizer, optax.sgd(1.0)) if config.uses_pn else optimizer


def _client_optimizer(
    config: Config, values: dict[str, Any], factor: Any, code: UserCode
) -> optax.GradientTransformation:
    rate, decay = values["lr"] * factor, values["weight_decay"]
    if is_reference(config.optimizer):
        optimizer = with_weight_decay(code.optimizer(config.optimizer, rate, factor), decay)
    else:
        optimizer = OPTIMIZERS[config.optimizer].build(values, rate, decay)
    if config.clip_norm:
        optimizer = optax.chain(optax.clip_by_global_norm(values["clip_norm"]), optimizer)
    if config.projects:
        return population_optimizer(optimizer, rate=values["population_lr"] * factor)
    return optimizer
