"""From a config and a data set to the pure functions of one run."""

from collections.abc import Callable, Collection, Generator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict
from jax.sharding import Mesh

from fedjax_act.config.assembly import Parts, resolve_parts
from fedjax_act.config.config import Config
from fedjax_act.config.hyperparameters import Hyperparameters, hyperparameters_of
from fedjax_act.config.parts.clients import hold_out_client_tests, seen_and_unseen, split_clients
from fedjax_act.config.parts.data import Scaling, scaling_of
from fedjax_act.config.parts.lora import divide, on_frozen
from fedjax_act.config.parts.norm import hold_frozen_statistics
from fedjax_act.config.parts.schedule import client_times
from fedjax_act.config.programs import program_checksums
from fedjax_act.config.settle import settle
from fedjax_act.config.trials import (
    MethodTraits,
    guessing_loss,
    method_traits,
    model_cost,
    model_shapes,
)
from fedjax_act.config.user_code import UserCode
from fedjax_act.data.clients import Clients, Cohort, cohort_of
from fedjax_act.data.dataset import Dataset, checksum
from fedjax_act.federated.calibration import calibrate
from fedjax_act.federated.schedule.scheduler import Scheduler
from fedjax_act.federated.state import Algorithm, RoundInfo, State
from fedjax_act.keys import Purpose, derive, with_secret
from fedjax_act.nn.conv.dispatch import convolution_method
from fedjax_act.nn.cost import Cost
from fedjax_act.nn.inputs import Standardized
from fedjax_act.storage import resume
from fedjax_act.storage.secret import new_secret
from fedjax_act.storage.stored_run import StoredRun
from fedjax_act.tasks.evaluation import Measured, measure_all, residuals
from fedjax_act.tasks.objective import task_loss
from fedjax_act.tasks.regression import on_standard_scale
from fedjax_act.tasks.scores import Score, choose_score, scores_of
from fedjax_act.tasks.task import Task
from fedjax_act.training import client_tests
from fedjax_act.training.first_weights import Start, frozen_weights, read_start, whole_model
from fedjax_act.training.own_models import ClientSamples, OwnModels
from fedjax_act.training.scoring import Scoring, Tested
from fedjax_act.training.suiting import suited
from fedjax_act.training.tuning import Tuning, tune
from fedjax_act.trees import PyTree, take_rows

_RESIDUAL_SAMPLES = 5000
_MADE_UP_SAMPLES = 256


class RunInputs(NamedTuple):
    """What differs between runs that share a compilation, besides their state."""

    hyperparameters: Hyperparameters
    clients: Clients  # as the rounds see them: an unseen one holds nothing
    own_tests: dict[str, Clients]  # the rows on which personal models are tested, by purpose
    with_unseen: Clients | None = None  # all clients with their samples, if any is unseen


@dataclass(frozen=True, kw_only=True)
class Experiment:
    """One run's pure functions, composed of its parts. It is cheap to make, as a sweep needs."""

    parts: Parts
    dataset: Dataset
    mesh: Mesh | None
    code: UserCode  # for the files and the checksums that runs share
    cost: Cost
    traits: MethodTraits
    given_tuning: Tuning | None = None

    @property
    def config(self) -> Config:
        return self.parts.config

    @property
    def devices(self) -> int:
        return 1 if self.mesh is None else self.mesh.size

    @cached_property
    def tuning(self) -> Tuning:
        return self.given_tuning or tune(
            self.parts, self.dataset, self.cost, self.traits, self.devices
        )

    @cached_property
    def scores(self) -> dict[str, Score]:
        return scores_of(self.parts.task)

    @cached_property
    def score(self) -> Score:
        """The metric that judges the run."""
        return self.judged(self.config.score or self.parts.task.score)

    def judged(self, name: str) -> Score:
        """Returns a metric as it judges the run: by the clients' mean, if they have own models."""
        return choose_score(self.scores, name)._replace(by_clients=self.traits.personal)

    @property
    def guessing_loss(self) -> float:
        return self.code.remembered(guessing_loss, self.config.task, self.parts.form)

    @cached_property
    def shapes(self) -> PyTree:
        """The shapes of the model's variables."""
        return model_shapes(self.config, self.parts.form, self.code)

    @cached_property
    def scaling(self) -> Scaling:
        return scaling_of(self.config, self.dataset)

    @cached_property
    def start(self) -> Start:
        """What `--init` gives. A run that has a checkpoint asks only if it needs `frozen`."""
        return read_start(self.config, self.parts.form, self.dataset.class_names, self.code)

    @property
    def frozen(self) -> PyTree:
        """The weights that LoRA keeps out of the state."""
        return frozen_weights(self.config, self.parts.form, self.code)

    @cached_property
    def data_checksum(self) -> str:
        return checksum(self.dataset)

    @cached_property
    def checksums(self) -> dict[str, str]:
        """The checksums of the user's code and split, and of the programs that use the code."""
        traced = program_checksums(self.config, self.parts.form, self.code)
        of_frozen = self.start.checksums if self.config.has_frozen_base else {}
        return self.code.checksums(self.config) | traced | dict(of_frozen)

    @cached_property
    def clients(self) -> Clients:
        return split_clients(self.config, self.dataset, self.code)

    @cached_property
    def client_tests(self) -> dict[str, client_tests.ClientTest]:
        """What the clients are scored on, for "test" and for any "validation"."""
        config, tests = self.config, {}
        for purpose, split in client_tests.tested_splits(self.dataset).items():
            if client_tests.has_own_samples(config, self.dataset, split):
                tests[purpose] = client_tests.own_samples(self.dataset, split, config.clients)
            elif config.clients > 1 or self.traits.personal:
                tests[purpose] = client_tests.dealt_samples(self.dataset, split, self.clients)
        return tests

    @cached_property
    def inputs(self) -> RunInputs:
        config = self.config
        own_tests = {}
        if self.traits.personal:
            own_tests = {purpose: test.holdings() for purpose, test in self.client_tests.items()}
        hyperparameters = hyperparameters_of(config)
        # As an argument, it lets seeds that hold out other samples share their programs.
        hyperparameters["scaling"] = tuple(np.array(each, np.float32) for each in self.scaling)
        if config.has_frozen_base:
            hyperparameters["frozen"] = self.frozen
        if config.has_secret:  # A run that goes on from a checkpoint puts its own here.
            hyperparameters["secret"] = new_secret()
        sizes = np.array(self.clients.sizes)
        sizes[self.unseen_ids] = 0
        if config.is_scheduled:
            hyperparameters["client_sizes"] = sizes
            hyperparameters |= client_times(config, self.dataset, self.code)
        if not config.unseen_clients:
            return RunInputs(hyperparameters, self.clients, own_tests)
        seen = replace(self.clients, sizes=jax.device_put(sizes))
        return RunInputs(hyperparameters, seen, own_tests, self.clients)

    @cached_property
    def unseen_ids(self) -> np.ndarray:
        return seen_and_unseen(self.config)[1] if self.config.unseen_clients else np.zeros(0, int)

    def check_continues(self, run: StoredRun, allow_changed_code: bool) -> list[str]:
        """Refuses a stored run that this cannot train on. Returns what to warn of."""
        resume.check_options(run, self.config)
        return resume.check_data_and_code(
            run, self.data_checksum, self.checksums, allow_changed_code
        )

    def model(
        self, hyperparameters: Hyperparameters, rounds_done: jax.Array | None = None
    ) -> Standardized:
        frozen = hyperparameters.get("frozen") or self.frozen
        network = on_frozen(self.config, self.parts.network(hyperparameters, rounds_done), frozen)
        return Standardized(network, *self._scaling(hyperparameters))

    def task(self, hyperparameters: Hyperparameters) -> Task:
        """Returns the task as the device computes it."""
        target = self._scaling(hyperparameters).target
        return on_standard_scale(self.parts.task, *target) if len(target) else self.parts.task

    def initial_state(
        self, key: jax.Array, inputs: RunInputs, data: PyTree, weights: PyTree = None
    ) -> State:
        """Returns the first state, from the `weights` of `start` if there are any.

        Where the host keeps the clients' state, its tables have a single row.
        """
        network, form = self.parts.network(inputs.hyperparameters), self.parts.form
        variables = whole_model(network, derive(key, Purpose.WEIGHTS), form, weights)
        if self.config.has_frozen_base:
            _, variables = divide(
                self.config, derive(key, Purpose.WEIGHTS, 0), variables, self.cost.head
            )
        elif not weights:
            model = self.model(inputs.hyperparameters)
            shown = self._made_up(key, model) if self.config.is_private else (data, inputs.clients)
            with self.arithmetic():
                variables = calibrate(model, variables, key, *shown)
        rows = 1 if self.tuning.host_feed else self.config.clients
        algorithm = self._algorithm(inputs.hyperparameters)
        state = algorithm.init(derive(key, Purpose.TRAINING), variables, clients=rows)
        if not self.config.is_scheduled:
            return state
        values = inputs.hyperparameters
        keyed = replace(state, key=self._round_key(values, state.key, state.round))
        started = self._scheduler(values, algorithm, state.round).start(keyed, data, inputs.clients)
        return replace(started, key=state.key)

    def next_clients(self, hyperparameters: Hyperparameters, state: State) -> jax.Array:
        """Returns the ids of the cohort that the next round trains."""
        if self.config.is_scheduled:
            return state.schedule.due.repliers
        return self.draw(hyperparameters, state.key, state.round)

    @property
    def has_padded_cohorts(self) -> bool:
        """Whether many places of a cohort may be empty."""
        return self.parts.sampler.padded or self.config.may_lose_jobs

    def draw(self, hyperparameters: Hyperparameters, key: jax.Array, round: jax.Array) -> jax.Array:
        """Returns the ids of any round's cohort, in a run without a schedule."""
        places = self.parts.sampler.draw(self._round_key(hyperparameters, key, round), round)
        if "seen_ids" not in hyperparameters:
            return places
        return jnp.where(places < 0, places, take_rows(hyperparameters["seen_ids"], places))

    def round(self, state: State, inputs: RunInputs, data: PyTree) -> tuple[State, RoundInfo]:
        """Draws the next cohort, and trains a round on it."""
        ids = self.next_clients(inputs.hyperparameters, state)
        cohort = cohort_of(inputs.clients, ids, padded=self.has_padded_cohorts)
        return self.round_of(inputs.hyperparameters, state, data, cohort)

    def round_of(
        self, hyperparameters: Hyperparameters, state: State, data: PyTree, cohort: Cohort
    ) -> tuple[State, RoundInfo]:
        """Trains a round on this cohort."""
        # Batches follow it too: a client's number, which picks its draws, depends on the others.
        keyed = replace(state, key=self._round_key(hyperparameters, state.key, state.round))
        with self.arithmetic():
            driver = algorithm = self._algorithm(hyperparameters, state.round)
            if self.config.is_scheduled:
                driver = self._scheduler(hyperparameters, algorithm, state.round + 1)
            after, info = driver.step(keyed, data, cohort)
        # The secret must reach no checkpoint, and the host keeps the past models.
        after = replace(after, key=state.key, past_models=None)
        return hold_frozen_statistics(self.config, hyperparameters, state, after), info

    def client_models(self, state: State, data: PyTree, cohort: Cohort) -> PyTree:
        """Returns the members' models, once they have trained the next round."""
        with self.arithmetic():
            algorithm = self._algorithm(self.inputs.hyperparameters, state.round)
            return algorithm.client_models(state, data, cohort)

    def evaluate(self, state: State, inputs: RunInputs, splits: PyTree) -> Tested:
        """Measures the test samples, on the device. `scoring` makes metrics of the result."""
        state = replace(state, variables=state.tested)
        task, batch_size = self.task(inputs.hyperparameters), self.tuning.eval_batch_size
        model = self.model(inputs.hyperparameters)
        with self.arithmetic():
            server = {
                role: measure_all(task, model, state.variables, splits[role], batch_size)
                for role in self.servers_splits
            }
            clients = self._measure_personal_models(state, inputs, splits)
            logged = {}
            if self.config.uses_pn:
                logged = self._residual_sizes(model, state, splits["train"])
        return Tested(server, clients, logged)

    @property
    def servers_splits(self) -> list[str]:
        """The splits on which the server's model is tested."""
        all_own = self.traits.personal and not self.config.unseen_clients
        unused = ("train", "client_test") if all_own else ("train",)
        return [role for role in self.dataset.splits if role not in unused]

    def scoring(self, tested: Tested) -> Scoring:
        """Returns the scoring of what `evaluate` gave, once that is on the host."""
        return Scoring(self.parts.task, self.dataset, self.client_tests, tested, self.unseen_ids)

    def own_models(self, state: State, inputs: RunInputs, train: PyTree) -> OwnModels:
        """Returns the clients' models in this state. Use them under `arithmetic`."""
        values, last_round = inputs.hyperparameters, jnp.maximum(state.round - 1, 0)
        loss = task_loss(self.task(values), self.model(values, last_round))
        return OwnModels(
            algorithm=self.parts.for_adapting(values, loss, **self._local_options),  # on one device
            traits=self.traits,
            model=self.model(values),
            state=replace(state, variables=state.tested),
            train=train,
            clients=inputs.with_unseen or inputs.clients,
            chunk=self.tuning.client_chunk,
        )

    def _measure_personal_models(
        self, state: State, inputs: RunInputs, splits: PyTree
    ) -> dict[str, Measured]:
        if not inputs.own_tests:
            return {}
        tests = {
            purpose: ClientSamples(splits[split], inputs.own_tests[purpose])
            for purpose, split in client_tests.tested_splits(self.dataset).items()
        }
        seen = inputs.hyperparameters.get("seen_ids", jnp.arange(self.config.clients))
        unseen = inputs.hyperparameters.get("unseen_ids")
        models = self.own_models(state, inputs, splits["train"])
        task = self.task(inputs.hyperparameters)
        return models.measure(task, tests, seen, unseen, self.tuning.eval_batch_size)

    @contextmanager
    def arithmetic(self) -> Generator[None]:
        """Sets how products and convolutions are computed, in any model."""
        exact = self.config.matmul_precision == "highest"
        precision = jax.default_matmul_precision("highest") if exact else nullcontext()
        with precision, convolution_method(self.tuning.convolution):
            yield

    def _scaling(self, hyperparameters: Hyperparameters) -> Scaling:
        return Scaling(*hyperparameters.get("scaling") or self.scaling)

    def _round_key(
        self, hyperparameters: Hyperparameters, key: jax.Array, round: jax.Array
    ) -> jax.Array:
        """Returns the key of all of a round's draws, given the state's."""
        if self.config.has_secret:
            return with_secret(key, round, hyperparameters["secret"])
        if self.config.is_private and self.config.dp_seed is not None:
            return derive(key, Purpose.SECRET, self.config.dp_seed)
        return key

    def _algorithm(
        self, hyperparameters: Hyperparameters, rounds_done: jax.Array | None = None
    ) -> Algorithm:
        loss = task_loss(self.task(hyperparameters), self.model(hyperparameters, rounds_done))
        return self.parts.algorithm(hyperparameters, loss, mesh=self.mesh, **self._local_options)

    def _scheduler(
        self, hyperparameters: Hyperparameters, algorithm: Algorithm, rounds_done: jax.Array
    ) -> Scheduler:
        """Returns the scheduler that plans the round after so many."""
        scheduler = self.parts.scheduler(hyperparameters, algorithm)
        if self.config.norm != "fixbn":
            return scheduler
        is_frozen = rounds_done >= hyperparameters["fixbn_round"]
        up, down = (jnp.where(is_frozen, size, 0) for size in self.traits.statistics_bytes)
        return replace(scheduler, unsent_bytes=(up, down))

    @property
    def _local_options(self) -> dict[str, Any]:
        return {
            "augment": self.parts.augment,
            "client_chunk": self.tuning.client_chunk,
            "micro_batch_size": self.tuning.micro_batch_size,
        }

    def _made_up(self, key: jax.Array, model: Standardized) -> tuple[PyTree, Clients]:
        """Returns noise on which PN can start under privacy, since it tells of no client's data."""
        shape = _MADE_UP_SAMPLES, *self.parts.form.shape
        key = derive(key, Purpose.CALIBRATION, 0, 0)
        if vocabulary := self.parts.form.vocabulary:
            noise = jax.random.randint(key, shape, 0, vocabulary)
        else:
            mean, spread = (jnp.array(v, ndmin=len(shape)) for v in (model.mean, model.deviation))
            noise = mean + spread * jax.random.normal(key, shape)
        return {"x": noise}, Clients.from_indices([range(_MADE_UP_SAMPLES)])

    def _residual_sizes(
        self, model: nn.Module, state: State, train: PyTree
    ) -> dict[str, jax.Array]:
        rows = jax.random.permutation(derive(state.key, Purpose.RESIDUALS), len(train["y"]))
        data = take_rows(train, rows[:_RESIDUAL_SAMPLES])
        batch_size = self.tuning.eval_batch_size
        by_path = flatten_dict(residuals(model, state.variables, data, batch_size=batch_size))
        sizes = {}
        for symbol, constraint in (("h1", "mean"), ("h2", "square")):
            values: list[PyTree] = [h for path, h in by_path.items() if path[-1] == constraint]
            magnitudes = jnp.abs(jnp.concatenate(values))
            sizes[f"residual_{symbol}_median"] = jnp.median(magnitudes)
            sizes[f"residual_{symbol}_max"] = magnitudes.max()
        return sizes


def build_experiment(
    config: Config,
    dataset: Dataset,
    mesh: Mesh | None = None,
    code: UserCode | None = None,
    *,
    chosen: Collection[str] | None = None,
    notify: Callable[[str], None] = lambda _: None,
) -> Experiment:
    """Settles the options, resolves them into parts, and refuses whatever could not train.

    If `chosen` names the options that the user chose, the others are first suited to the data
    and to the first weights, of which `notify` is told.
    """
    code = code or UserCode()
    if chosen is not None:
        config = suited(config, dataset, chosen, code, notify)
    config, form = settle(config, dataset, code)
    dataset = hold_out_client_tests(config, dataset, code)
    form = form._replace(shape=dataset.train["x"].shape[1:])  # Other rows have other categories.
    return Experiment(
        parts=resolve_parts(config, form, code),
        dataset=dataset,
        mesh=mesh,
        code=code,
        cost=model_cost(config, form, code),
        traits=method_traits(config, form, code),
    )
