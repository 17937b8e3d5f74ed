"""The model with which one client of a stored run is tested."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fedjax_act.config.config import Config
from fedjax_act.config.hyperparameters import hyperparameters_of, option_values
from fedjax_act.config.parts.clients import seen_and_unseen
from fedjax_act.config.parts.rule import resolve_method
from fedjax_act.config.settle import resolve
from fedjax_act.config.user_code import UserCode, blamed_on
from fedjax_act.data.dataset import Dataset
from fedjax_act.data.sources.labels import some
from fedjax_act.errors import InputError
from fedjax_act.federated.federate import own_model, rule_without_frozen
from fedjax_act.federated.loss import Variables
from fedjax_act.federated.rule import Rule, overrides
from fedjax_act.storage import checkpoints, resume
from fedjax_act.storage.client_rows import rows_of, with_tables
from fedjax_act.storage.partition_file import read_client_names
from fedjax_act.storage.stored_run import StoredRun
from fedjax_act.training.compiled import CompiledRound
from fedjax_act.training.experiment import build_experiment
from fedjax_act.training.own_models import OwnModel, OwnModels
from fedjax_act.trees import PyTree, take_rows


class StoredClient(NamedTuple):
    number: int
    name: str | None  # in the data, where the clients are the data's own

    def describe(self) -> str:
        return f"client {self.number}" if self.name is None else f"client {self.name!r}"


class ClientModel(NamedTuple):
    round: int
    variables: Variables
    outputs: Callable[[jax.Array], jax.Array] | None = None  # of samples, by the rule's `predict`


def find_client(run: StoredRun, client: int | str) -> StoredClient:
    """Returns the client with this number or name. Text is read as a name first."""
    names, count = read_client_names(run.folder), resolve(run.config).clients
    if isinstance(client, str) and client in names:
        return StoredClient(names.index(client), client)
    if re.fullmatch(r"\d{1,10}", str(client)) and (number := int(client)) < count:
        return StoredClient(number, names[number] if names else None)
    or_name = f", or a name: {some(names)}" if names else ""
    raise InputError(
        f"{run.folder} has no client {client!r}. Give a number from 0 to {count - 1}{or_name}."
    )


def has_personal_models(run: StoredRun, code: UserCode) -> bool:
    """Returns whether clients have models of their own. An earlier run does not record that."""
    if run.saved.personal is not None:
        return run.saved.personal
    return overrides(_rule_of(run.config, code), "personalize")


def read_client_model(
    run: StoredRun,
    client: int,
    round: int | None,
    code: UserCode,
    data: Callable[[], Dataset],
    *,
    to_predict: bool = False,
) -> ClientModel:
    """Returns the model with which the client was tested after a round.

    `data` is called only if the client trains before its test, or if the caller is `to_predict`
    and the rule makes predictions of its own.
    """
    rounds_done, shared = checkpoints.read_model(run.folder, round)
    if not has_personal_models(run, code):
        return ClientModel(rounds_done, shared)
    config = resolve(run.config)
    rule = _rule_of(config, code)
    is_unseen = config.unseen_clients > 0 and client in seen_and_unseen(config)[1]
    trains = is_unseen or config.fine_tune_epochs or overrides(rule, "adapt")
    if trains or (to_predict and overrides(rule, "predict")):
        return _as_tested(run, client, rounds_done, code, data())
    variables = jax.device_put(shared)
    inner_rule, fixed = rule_without_frozen(rule, variables, config.freeze)
    blame = partial(blamed_on, "--algorithm", config.algorithm)
    with blame():
        shapes = jax.eval_shape(inner_rule.client_memory, fixed.inside(variables))
    path = checkpoints.find(run.folder, rounds_done)
    memory = checkpoints.read_client_memory(path, shapes, client, config.clients)
    with blame():
        own = own_model(rule, variables, jax.device_put(memory), config.freeze)
    return ClientModel(rounds_done, jax.tree.map(np.asarray, own))


def _as_tested(
    run: StoredRun, client: int, round: int, code: UserCode, dataset: Dataset
) -> ClientModel:
    """Repeats what the run's test did for one client."""
    # The run's own chunks may have suited another device.
    config = replace(run.config, feed="host", client_chunk=None)
    experiment = build_experiment(config, dataset, code=code)
    resume.check_data_and_code(run, experiment.data_checksum, {}, allow_changed_code=True)
    shapes = CompiledRound(experiment).state_shapes()
    stored = checkpoints.restore(checkpoints.find(run.folder, round), shapes)
    rows = rows_of(stored, np.array([client]), config.clients)
    memory = jax.tree.map(lambda row: _ForAnyClient(row[0]), rows["client_memory"])
    state = jax.device_put(with_tables(stored, None))
    state = replace(state, key=jax.random.wrap_key_data(state.key), client_memory=memory)

    def models(train: PyTree) -> OwnModels:
        return experiment.own_models(state, experiment.inputs, train)

    @jax.jit
    def find(train: PyTree) -> OwnModel:
        unseen = client in experiment.unseen_ids
        return take_rows(models(train).of_group(jnp.array([client]), unseen=unseen), 0)

    with experiment.arithmetic():
        own = jax.device_get(find(experiment.dataset.train))
    outputs = partial(models(None).outputs, own, mask=None) if experiment.traits.predicts else None
    return ClientModel(round, own.variables, outputs)


@dataclass(frozen=True)
class _ForAnyClient:
    """Stands for a column of the clients' memory, of which only one client's row is read."""

    row: np.ndarray

    def take_rows(self, rows: jax.Array) -> jax.Array:
        return jnp.broadcast_to(self.row, (*jnp.shape(rows), *self.row.shape))


def _rule_of(config: Config, code: UserCode) -> Rule:
    config = resolve(config)
    values = option_values(config, hyperparameters_of(config))
    return resolve_method(config, code).build_rule(values)
