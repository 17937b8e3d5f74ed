"""This project's side of the benchmark: the round that `fedjax-act run` compiles."""

import time
import timeit
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial

import flax_models
import jax
import jax.numpy as jnp
import joblib
import numpy as np
from flax.traverse_util import flatten_dict
from jax.experimental import io_callback
from workload import TEST_IMAGES, Batch, Federation, RoundResult, Weights, Workload

import fedjax_act as fa
from fedjax_act.config.config import Config
from fedjax_act.data.clients import holdings_of
from fedjax_act.nn.kernels.build import uses_kernels
from fedjax_act.training.compiled import CompiledRound
from fedjax_act.training.experiment import build_experiment
from fedjax_act.training.tuning import compiler_options

_USERS_MODELS = {
    name: f"{flax_models.__file__}:{model.__name__}" for name, model in flax_models.MODELS.items()
}


class Side:
    def __init__(self, workload: Workload) -> None:
        config = Config(
            act=workload.act,
            model=_USERS_MODELS.get(workload.model, workload.model),
            norm=workload.norm,
            data_dir=workload.data_dir,
            width=workload.width,
            clients=workload.clients,
            participation=workload.cohort / workload.clients,
            partition=workload.partition,
            crop_padding=4 * workload.augment,
            flip=workload.augment,
            local_epochs=workload.epochs,
            batch_size=workload.batch_size,
            lr=workload.lr,
            lr_milestones=workload.lr_milestones,
            momentum=workload.momentum,
            weight_decay=workload.weight_decay,
        )
        dataset = fa.load_dataset("cifar10", data_dir=workload.data_dir)
        test = {name: array[:TEST_IMAGES] for name, array in dataset.test.items()}
        dataset = replace(dataset, test=test)
        self.experiment = build_experiment(config, dataset)

    def start(self) -> None:
        self.compiled = CompiledRound(self.experiment)
        start = self.compiled.initial_state(self.experiment)
        self.state, self.inputs = self.compiled.to_devices(start, self.experiment.inputs)

    def version(self) -> str:
        path = "compiled kernels" if uses_kernels() else "plain JAX"
        return f"fedjax-act on jax {jax.__version__}, {jax.devices()[0].device_kind}, {path}"

    def save_federation(self, path: str) -> None:
        dataset, clients = self.experiment.dataset, jax.device_get(self.inputs.clients)
        mean, deviation = dataset.channel_statistics()
        federation = Federation(
            train=(dataset.train["x"], dataset.train["y"]),
            test=(dataset.test["x"], dataset.test["y"]),
            holdings=holdings_of(clients),
            mean=mean,
            deviation=deviation,
            width=self.experiment.config.width,
            weights=self.weights(),
            operations=self.experiment.cost.operations,
        )
        joblib.dump(federation, path)

    def weights(self) -> Weights:
        # A fresh `init` lists layers as they ran; `jit` has sorted the state's by name.
        order = []

        def note_order() -> None:
            image = self.experiment.dataset.train["x"][:1]
            model = self.experiment.model(self.inputs.hyperparameters)
            order.extend(flatten_dict(model.init(jax.random.key(0), image)["params"]))

        jax.eval_shape(note_order)
        params = flatten_dict(self.state.variables["params"])
        return [np.array(params[path]) for path in order]

    def train_round(self) -> RoundResult:
        self.compiled.compile_round([(self.state, self.inputs)])
        started = time.perf_counter()
        [(self.state, info)], _ = self.compiled.train_round([(self.state, self.inputs)])
        return RoundResult(
            clients=info.clients.tolist(),
            images=int(info.samples),
            seconds=time.perf_counter() - started,
            train_loss=float(info.train_loss),
        )

    def test_accuracy(self) -> float:
        return float(self._evaluate(self.state.variables, self.experiment.dataset.test)["accuracy"])

    @cached_property
    def _evaluate(self) -> Callable[..., dict[str, jax.Array]]:
        # Not `CompiledRound.test`, which under PN also passes training images, for the residuals.
        model = self.experiment.model(self.inputs.hyperparameters)
        evaluate = partial(fa.evaluate, model, batch_size=self.experiment.tuning.eval_batch_size)
        return jax.jit(evaluate, compiler_options=compiler_options())

    def product_rate(self) -> float:
        """Operations a second in a large matrix product, at best."""
        matrix, multiply = jnp.ones((2048, 2048)), jax.jit(jnp.matmul)
        trials = timeit.repeat(
            lambda: multiply(matrix, matrix).block_until_ready(), number=1, repeat=20
        )
        return 2 * len(matrix) ** 3 / min(trials)

    def record_batches(self) -> None:
        """From now on, keep each batch as the model gets it. Clients must run one at a time."""
        experiment, crop_and_flip = self.experiment, fa.crop_and_flip()
        self.recorded: list[Batch] = []

        def keep(batch: dict[str, jax.Array]) -> None:
            self.recorded.append((np.array(batch["x"]), np.array(batch["y"])))

        def augment(key: jax.Array, batch: dict[str, jax.Array]) -> dict[str, jax.Array]:
            batch = crop_and_flip(key, batch)
            io_callback(keep, None, batch, ordered=True)
            return batch

        config = replace(experiment.config, client_chunk=1)
        self.experiment = replace(experiment, config=config, augment=augment)

    def take_batches(self) -> list[Batch]:
        jax.effects_barrier()
        batches, self.recorded = self.recorded, []
        return batches
