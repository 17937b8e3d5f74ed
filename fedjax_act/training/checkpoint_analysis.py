"""The analyses of one checkpoint, as plain numbers."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import jax
import numpy as np
from flax.traverse_util import flatten_dict

from fedjax_act.analysis.distance import layer_of, weight_distances
from fedjax_act.analysis.features import Distribution, feature_distribution
from fedjax_act.analysis.landscape import landscape_directions, loss_landscape
from fedjax_act.analysis.similarity import alignments, layer_grams
from fedjax_act.data.dataset import Dataset
from fedjax_act.data.feed import CohortSamples
from fedjax_act.errors import InputError, suggestion
from fedjax_act.federated.sampling import Sampler
from fedjax_act.federated.state import State
from fedjax_act.nn.adapter import initialize
from fedjax_act.storage import checkpoints, resume
from fedjax_act.storage.client_rows import rows_of, with_tables
from fedjax_act.storage.stored_run import StoredRun
from fedjax_act.tasks.evaluation import evaluate
from fedjax_act.tasks.task import LOSS
from fedjax_act.training.compiled import CompiledRound
from fedjax_act.training.experiment import build_experiment
from fedjax_act.training.progress import Messages
from fedjax_act.trees import PyTree

Findings = dict[str, Any]
Advance = Callable[[], None]  # called after each piece of a long analysis


class CheckpointAnalysis:
    """Subsets and directions follow `seed` alone, so all runs on one data set share them."""

    def __init__(self, run: StoredRun, dataset: Dataset, seed: int) -> None:
        self.folder = run.folder
        self._seed = seed
        if dataset.tokenizer or run.config.has_frozen_base:
            raise InputError(
                f"The run in {run.folder} has text or LoRA. The analyses need layers that all "
                "train, on samples without padding. `fedjax-act report` works for any run."
            )
        # The run's own chunks and batches may have suited another device.
        config = replace(run.config, feed="host", client_chunk=None, eval_batch_size=None)
        try:
            self.experiment = build_experiment(config, dataset)
        except InputError as error:
            raise InputError(
                f"The run in {run.folder} cannot be rebuilt from here. Work from the folder in "
                f"which it was started, with the same code and data. {error}"
            ) from None
        resume.check_unedited(run.folder, run.config)
        data, code = self.experiment.data_checksum, self.experiment.checksums
        for warning in resume.check_data_and_code(run, data, code, allow_changed_code=True):
            Messages().warn(f"{run.folder}: {warning}")
        if self.experiment.traits.personal and not config.upload_personal:
            Messages().warn(
                f"{run.folder}: its clients have models of their own. The features and the "
                "landscape are those of the server's model, which no client uses."
            )
        self._model = self.experiment.model(self.experiment.inputs.hyperparameters)

    def restore(self, round: int | None) -> None:
        restore = partial(checkpoints.restore, shapes=self._shapes)
        self._stored = checkpoints.read_latest(self.folder, round, restore)
        self._state = jax.device_put(with_tables(self._stored, None))
        self.round = int(self._stored.round)

    def class_images(self, name: str | None, count: int) -> tuple[str | None, np.ndarray]:
        """Returns a class, by its name or else its number, and up to `count` of its test images."""
        names, test = self.experiment.dataset.class_names, self.experiment.dataset.test
        if not names:
            if name is not None:
                raise InputError(f"The task of {self.folder} has no classes. Leave --label out.")
            return None, test["x"][:count]
        if name is None:
            label = int(test["y"].min())
        elif name in names:
            label = names.index(name)
        elif name.isdecimal() and int(name) < len(names):
            label = int(name)
        else:
            hint = suggestion(name, names) or f" The first are {', '.join(names[:10])}."
            raise InputError(f"--label {name!r} is no class of {self.folder}.{hint}")
        if label not in test["y"]:
            raise InputError(f"The class {names[label]!r} has no test image. Give another --label.")
        return names[label], test["x"][test["y"] == label][:count]

    def distribution(self, images: np.ndarray, limits: tuple[float, float]) -> Distribution:
        return jax.device_get(self._histogram(self._state.tested, images, limits=limits))

    def train_clients(self, count: int) -> tuple[list[int], PyTree]:
        """Trains clients for one round. Returns their ids, and their stacked models on the host."""
        experiment = self.experiment
        key = jax.random.wrap_key_data(self._state.key)
        clients = experiment.config.clients
        seen = np.setdiff1d(np.arange(clients), experiment.unseen_ids)
        ids = seen[np.asarray(Sampler(len(seen), min(count, len(seen))).draw(key, self.round))]
        samples = CohortSamples(experiment.dataset.train, experiment.inputs.clients, len(ids))
        state = with_tables(replace(self._state, key=key), rows_of(self._stored, ids, clients))
        models = jax.jit(experiment.client_models)(state, *samples.gather(ids))
        return ids.tolist(), jax.device_get(jax.block_until_ready(models))

    def similarity(self, models: PyTree, images: int, advance: Advance) -> Findings:
        subset = self._test_subset(images)["x"]
        grams = []
        compute = jax.jit(partial(layer_grams, self._model))
        for client in range(len(jax.tree.leaves(models)[0])):
            variables = jax.tree.map(lambda leaf, client=client: leaf[client], models)
            grams.append(jax.block_until_ready(compute(variables, subset)))
            advance()
        align = jax.jit(lambda each: alignments(jax.numpy.stack(each)))
        layers = {name: align([gram[name] for gram in grams]) for name in grams[0]}
        return {"images": len(subset), "layers": _pairwise(layers)}

    def distances(self, models: PyTree) -> Findings:
        distances = jax.jit(weight_distances)(models["params"])
        return {"layers": _pairwise({name: distances[name] for name in self._layer_order()})}

    def landscape(self, images: int, points: int, span: float, advance: Advance) -> Findings:
        subset, variables = self._test_subset(images), self._state.tested
        task, batch_size = self.experiment.task({}), self.experiment.tuning.eval_batch_size
        steps = np.linspace(-span, span, points, dtype=np.float32)
        directions = jax.jit(landscape_directions)(jax.random.key(self._seed), variables["params"])

        @jax.jit
        def row(variables: PyTree, directions: PyTree, data: PyTree, y: jax.Array) -> jax.Array:
            def loss(params: PyTree) -> jax.Array:
                moved = {**variables, "params": params}
                return evaluate(self._model, moved, data, batch_size=batch_size, task=task)[LOSS]

            return loss_landscape(loss, variables["params"], directions, steps, y)[0]

        rows = []
        for y in steps:
            rows.append(jax.block_until_ready(row(variables, directions, subset, y)))
            advance()
        losses = np.array(rows)
        return {
            "images": len(subset["y"]),
            "steps": strict(steps),
            "centre": strict(losses[points // 2, points // 2]),
            "range": strict(np.ptp(losses)),
            "loss": strict(losses),
        }

    @cached_property
    def _shapes(self) -> State:
        return CompiledRound(self.experiment).state_shapes()

    @cached_property
    def _histogram(self) -> Callable[..., Distribution]:
        return jax.jit(partial(feature_distribution, self._model))

    def _test_subset(self, count: int) -> dict[str, np.ndarray]:
        test = self.experiment.dataset.test
        rows = np.random.RandomState(self._seed).permutation(len(test["y"]))[:count]
        return {name: array[np.sort(rows)] for name, array in test.items()}

    def _layer_order(self) -> list[str]:
        """Returns the layers in the order in which they run. `jit` would sort them by name."""
        paths: list[Any] = []
        image = self.experiment.dataset.train["x"][:1]
        jax.eval_shape(
            lambda: paths.extend(
                flatten_dict(initialize(self._model, jax.random.key(0), image)["params"])
            )
        )
        return list(dict.fromkeys("/".join(layer_of(path)) for path in paths))


def strict(values: Any) -> Any:
    """Returns the numbers as strict JSON can hold them, with None where they are not finite."""
    array = np.asarray(values, float)
    return np.where(np.isfinite(array), array.astype(object), None).tolist()  # type: ignore


def _pairwise(layers: dict[str, Any]) -> Findings:
    def summarize(matrix: np.ndarray) -> Findings:
        pairs = matrix[np.triu_indices(len(matrix), 1)]
        return {"mean": strict(pairs.mean()), "pairs": strict(matrix)}

    return {name: summarize(np.asarray(matrix)) for name, matrix in layers.items()}
