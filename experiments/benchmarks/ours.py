"""This project's side of the benchmark: the round that `fedjax-act run` compiles."""

import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import Any

import flax_models
import jax
import joblib
import numpy as np
from flax.traverse_util import flatten_dict
from jax.experimental import io_callback
from profiles import time_by_kernel
from workload import TEST_IMAGES, Batch, Federation, RoundResult, Weights, Workload

import fedjax_act as fa
from fedjax_act.config.config import Config
from fedjax_act.data.clients import holdings_of
from fedjax_act.federated.loss import Variables
from fedjax_act.nn.kernels.build import uses_kernels
from fedjax_act.training.compiled import CompiledRound
from fedjax_act.training.device import visible_mesh
from fedjax_act.training.experiment import build_experiment
from fedjax_act.training.feeds import PlacedRun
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
            precision=workload.precision,
            dataset=workload.dataset,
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
        dataset = fa.load_dataset(workload.dataset, data_dir=workload.data_dir)
        test = {name: array[:TEST_IMAGES] for name, array in dataset.test.items()}
        dataset = replace(dataset, test=test)
        self.experiment = build_experiment(config, dataset, visible_mesh())

    def start(self) -> None:
        self.compiled = CompiledRound(self.experiment)
        start = self.compiled.initial_state(self.experiment)
        self.state, self.inputs = self.compiled.to_devices(start, self.experiment.inputs)

    def version(self) -> str:
        path = "compiled kernels" if uses_kernels() else "plain JAX"
        return f"fedjax-act on jax {jax.__version__}, {jax.devices()[0].device_kind}, {path}"

    def save_federation(self, path: str) -> None:
        """Writes the file from which peers take our data, split and first weights."""
        dataset, clients = self.experiment.dataset, jax.device_get(self.experiment.clients)
        mean, deviation = self.experiment.scaling
        first = self.compiled.initial_state(self.experiment)
        federation = Federation(
            train=(dataset.train["x"], dataset.train["y"]),
            test=(dataset.test["x"], dataset.test["y"]),
            holdings=holdings_of(clients),
            mean=mean,
            deviation=deviation,
            weights=None if self.experiment.config.uses_pn else self._in_order(first.variables),
        )
        joblib.dump(federation, path)

    def weights(self) -> Weights:
        return self._in_order(self.state.variables)

    def _in_order(self, variables: Variables) -> Weights:
        # A fresh `init` lists layers as they ran; `jit` has sorted the state's by name.
        order = []

        def note_order() -> None:
            image = self.experiment.dataset.train["x"][:1]
            model = self.experiment.model(self.inputs.hyperparameters)
            order.extend(flatten_dict(model.init(jax.random.key(0), image)["params"]))

        jax.eval_shape(note_order)
        params = flatten_dict(variables["params"])
        return [np.array(params[path]) for path in order]

    def train_round(self) -> RoundResult:
        runs = [PlacedRun(self.state, self.inputs)]
        self.compiled.compile_round(runs)
        started = time.perf_counter()
        [(self.state, info)], _ = self.compiled.train_round(runs)
        return RoundResult(
            clients=info.clients.tolist(),
            images=int(info.samples),
            seconds=time.perf_counter() - started,
            train_loss=float(info.train_loss),
        )

    def test_accuracy(self) -> float:
        return float(self._accuracy(self.state.variables, self._test_set))

    @cached_property
    def _test_set(self) -> dict[str, jax.Array]:
        return jax.device_put(dict(self.experiment.dataset.test))

    @cached_property
    def _accuracy(self) -> Callable[..., jax.Array]:
        # Not `CompiledRound.test`, which under PN also passes training images, for the residuals.
        model = self.experiment.model(self.inputs.hyperparameters)
        batch_size = self.experiment.tuning.eval_batch_size

        def accuracy(variables: Variables, data: dict[str, jax.Array]) -> jax.Array:
            # The other metrics stay unused, so the host computes no AUC and no F1.
            return fa.evaluate(model, variables, data, batch_size=batch_size)["accuracy"]

        return jax.jit(accuracy, compiler_options=compiler_options())

    def profile(self) -> dict[str, Any]:
        """Trains one more round, and returns where its time went."""
        options = jax.profiler.ProfileOptions()
        options.python_tracer_level = 0
        with tempfile.TemporaryDirectory() as folder:
            with jax.profiler.trace(folder, profiler_options=options):
                seconds = self.train_round().seconds
            return {"round_seconds": round(seconds, 4)} | time_by_kernel(folder)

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

        # Only a round that the host feeds may call back into Python with a built-in model.
        config = replace(experiment.config, client_chunk=1, feed="host")
        parts = replace(experiment.parts, config=config, augment=augment)
        self.experiment = replace(experiment, parts=parts)

    def take_batches(self) -> list[Batch]:
        jax.effects_barrier()
        batches, self.recorded = self.recorded, []
        return batches
