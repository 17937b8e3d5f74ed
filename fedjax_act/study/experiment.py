"""From a config and a data set to the pure functions of one run."""

from dataclasses import dataclass

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax.traverse_util import flatten_dict

from fedjax_act.data.augment import crop_and_flip
from fedjax_act.data.clients import Clients, sample
from fedjax_act.data.dataset import Dataset
from fedjax_act.data.partition import dirichlet_split
from fedjax_act.errors import InputError
from fedjax_act.federated.algorithm import Algorithm, RoundInfo, State
from fedjax_act.federated.calibration import calibrate
from fedjax_act.federated.classifier import evaluate, residuals
from fedjax_act.keys import Purpose, derive
from fedjax_act.nn.cost import Cost, count_cost
from fedjax_act.study.build import build_algorithm, build_model
from fedjax_act.study.config import Config
from fedjax_act.study.device import Tuning, tune
from fedjax_act.study.resolve import resolve
from fedjax_act.trees import PyTree, take_rows

_RESIDUAL_SAMPLES = 5000


@dataclass(frozen=True, kw_only=True)
class Experiment:
    config: Config
    dataset: Dataset
    cost: Cost
    tuning: Tuning
    clients: Clients
    model: nn.Module
    algorithm: Algorithm

    def initial_state(self, key: jax.Array, data: PyTree, clients: Clients) -> State:
        variables = dict(self.model.init(derive(key, Purpose.WEIGHTS), data["x"][:1]))
        variables = calibrate(self.model, variables, key, data, clients)
        return self.algorithm.init(
            derive(key, Purpose.TRAINING), variables, clients=self.config.clients
        )

    def round(self, state: State, data: PyTree, clients: Clients) -> tuple[State, RoundInfo]:
        cohort = sample(state.key, state.round, clients, self.config.cohort_size)
        return self.algorithm.step(state, data, cohort)

    def evaluate(self, state: State, train: PyTree, test: PyTree) -> dict[str, jax.Array]:
        """What a tested round adds to its line of metrics."""
        scores = evaluate(self.model, state.variables, test, batch_size=self.tuning.eval_batch_size)
        metrics = {f"test_{name}": value for name, value in scores.items()}
        return metrics | self._residual_sizes(state, train) if self.config.uses_pn else metrics

    def _residual_sizes(self, state: State, train: PyTree) -> dict[str, jax.Array]:
        rows = jax.random.permutation(derive(state.key, Purpose.RESIDUALS), len(train["y"]))
        data, batch_size = take_rows(train, rows[:_RESIDUAL_SAMPLES]), self.tuning.eval_batch_size
        by_path = flatten_dict(residuals(self.model, state.variables, data, batch_size=batch_size))
        sizes = {}
        for symbol, constraint in (("h1", "mean"), ("h2", "square")):
            values: list[PyTree] = [h for path, h in by_path.items() if path[-1] == constraint]
            magnitudes = jnp.abs(jnp.concatenate(values))
            sizes[f"residual_{symbol}_median"] = jnp.median(magnitudes)
            sizes[f"residual_{symbol}_max"] = magnitudes.max()
        return sizes


def build_experiment(config: Config, dataset: Dataset) -> Experiment:
    config = resolve(config)
    _check_against_data(config, dataset)
    model = build_model(config, dataset)
    cost = count_cost(model, dataset.train["x"].shape[1:])
    tuning = tune(config, cost)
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
        cost=cost,
        tuning=tuning,
        clients=clients,
        model=model,
        algorithm=build_algorithm(config, model, tuning, augment),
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
