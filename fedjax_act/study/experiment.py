"""From a config and a data set to the pure functions of one run."""

from dataclasses import dataclass, replace

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

from fedjax_act.data.augment import Augment, crop_and_flip
from fedjax_act.data.clients import Clients, sample
from fedjax_act.data.dataset import Dataset
from fedjax_act.data.partition import dirichlet_split
from fedjax_act.errors import InputError
from fedjax_act.federated.algorithm import Algorithm, RoundInfo, State
from fedjax_act.federated.classifier import classifier, evaluate
from fedjax_act.federated.fedavg import fedavg
from fedjax_act.federated.loss import Variables
from fedjax_act.keys import Purpose, derive
from fedjax_act.nn.activations import activation
from fedjax_act.nn.inputs import Standardized
from fedjax_act.nn.models import MODELS
from fedjax_act.study.config import Config
from fedjax_act.study.device import Tuning, tune
from fedjax_act.trees import PyTree


@dataclass(frozen=True, kw_only=True)
class Experiment:
    config: Config
    dataset: Dataset
    tuning: Tuning
    clients: Clients
    model: nn.Module
    algorithm: Algorithm

    def initial_state(self, key: jax.Array) -> State:
        image = jnp.zeros_like(self.dataset.train["x"][:1])
        variables = dict(self.model.init(derive(key, Purpose.WEIGHTS), image))
        return self.algorithm.init(
            derive(key, Purpose.TRAINING), variables, clients=self.config.clients
        )

    def round(self, state: State, data: PyTree, clients: Clients) -> tuple[State, RoundInfo]:
        cohort = sample(state.key, state.round, clients, self.config.cohort_size)
        return self.algorithm.step(state, data, cohort)

    def evaluate(self, variables: Variables, data: PyTree) -> dict[str, jax.Array]:
        return evaluate(self.model, variables, data, batch_size=self.tuning.eval_batch_size)


def build_experiment(config: Config, dataset: Dataset) -> Experiment:
    _check_against_data(config, dataset)
    network = MODELS[config.model](
        classes=len(dataset.class_names),
        act=activation(config.act),
        dtype=jnp.dtype(config.precision),
        **({} if config.width is None else {"width": config.width}),
    )
    config = replace(config, width=network.width)
    model = Standardized(network, *dataset.channel_statistics())
    tuning = tune(config, dataset.train["x"].shape[1:3], network.width)
    clients = dirichlet_split(
        derive(jax.random.key(config.seed), Purpose.PARTITION),
        dataset.train["y"],
        clients=config.clients,
        alpha=config.alpha,
    )
    augment = crop_and_flip(padding=config.crop_padding, flip=config.flip)
    return Experiment(
        config=config,
        dataset=dataset,
        tuning=tuning,
        clients=clients,
        model=model,
        algorithm=build_algorithm(config, model, tuning, augment),
    )


def learning_rate(config: Config, rounds_done: jax.Array) -> jax.Array:
    decays = (rounds_done >= jnp.array(config.lr_milestones, jnp.int32)).sum()
    return config.lr * config.lr_decay**decays


def build_algorithm(
    config: Config, model: nn.Module, tuning: Tuning, augment: Augment
) -> Algorithm:
    def optimizer(rounds_done: jax.Array) -> optax.GradientTransformation:
        return optax.chain(
            optax.add_decayed_weights(config.weight_decay),
            optax.sgd(learning_rate(config, rounds_done), config.momentum or None),
        )

    return fedavg(
        classifier(model),
        optimizer,
        batch_size=config.batch_size,
        epochs=config.local_epochs,
        augment=augment,
        aggregation=config.aggregation,
        server_optimizer=optax.sgd(config.server_lr),
        keep_momentum=config.keep_momentum,
        drop_diverged=config.drop_diverged,
        client_chunk=tuning.client_chunk,
        micro_batch_size=tuning.micro_batch_size,
    )


def _check_against_data(config: Config, dataset: Dataset) -> None:
    images, height, width, _ = dataset.train["x"].shape
    if config.clients > images:
        raise InputError(
            f"--clients is {config.clients}, but {config.dataset} has only {images} training "
            f"images. Use --clients={images} or fewer."
        )
    if config.crop_padding >= min(height, width):
        raise InputError(
            f"--crop-padding is {config.crop_padding}, which can crop a {height}x{width} image "
            f"away whole. Use --crop-padding={min(height, width) - 1} or less."
        )
