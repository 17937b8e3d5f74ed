"""Giving each client the model with which it is tested, and running that on its test samples."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

from fedjax_act.config.trials import MethodTraits
from fedjax_act.data.batching import batch_positions, count_batches, even_size
from fedjax_act.data.clients import Clients, cohort_of, with_own_rows
from fedjax_act.federated.loss import Variables
from fedjax_act.federated.state import TABLES, Algorithm, State
from fedjax_act.nn.adapter import apply
from fedjax_act.nn.features import apply_with_features
from fedjax_act.nn.moments import widened
from fedjax_act.tasks.evaluation import Measured, measure
from fedjax_act.tasks.task import Task
from fedjax_act.trees import PyTree, count_bytes, take_rows

# Clients that adapt in one go, so that cores with small clients have more to take.
_GROUP, _GROUP_BYTES = 32, 2**27


class OwnModel(NamedTuple):
    """What one client is tested with or, with an axis in front, each of a group."""

    variables: Variables
    memory: PyTree  # the rule's, if it predicts by itself
    is_known: jax.Array  # False for a client that only the test data names


class ClientSamples(NamedTuple):
    samples: PyTree
    holdings: Clients  # each client's rows of them


@dataclass(frozen=True, kw_only=True)
class OwnModels:
    """The clients' models in one state. They adapt on `train` alone, of which `clients` hold rows.

    Attributes:
        chunk: The number of clients that train side by side.
    """

    algorithm: Algorithm
    traits: MethodTraits
    model: nn.Module
    state: State
    train: PyTree
    clients: Clients
    chunk: int

    def of_group(self, ids: jax.Array, *, unseen: bool) -> OwnModel:
        """Returns these clients' models, stacked. `unseen` ones first train as newcomers."""
        is_known = (ids >= 0) & (ids < len(self.clients.sizes))
        cohort = cohort_of(self.clients, jnp.where(is_known, ids, -1))
        # The tables may be large or on the host, so all that follows gets only the group's rows.
        state = self._with_memory(take_rows(self.state.client_memory, cohort.state_rows))
        cohort = with_own_rows(cohort)
        if unseen:
            state = self.algorithm.join(state, self.train, cohort)
        if self.traits.adapts:
            variables = self.algorithm.adapted(state, self.train, cohort)
        else:
            variables = jax.vmap(partial(self.algorithm.personal, state))(cohort.state_rows)
        return OwnModel(variables, state.client_memory if self.traits.predicts else None, is_known)

    def outputs(self, own: OwnModel, samples: jax.Array, mask: jax.Array | None) -> jax.Array:
        """Returns the outputs on which one client is scored."""
        if not self.traits.predicts:
            return widened(apply(self.model, own.variables, samples, mask=mask))
        logits, features = apply_with_features(self.model, own.variables, samples, mask=mask)
        alone = self._with_memory(jax.tree.map(lambda leaf: leaf[None], own.memory))
        predicted = self.algorithm.predict(alone, 0, widened(logits), features)
        return jnp.where(own.is_known, predicted, logits)

    def measure(
        self,
        task: Task,
        tests: Mapping[str, ClientSamples],
        seen: jax.Array,
        unseen: jax.Array | None,
        batch_size: int,
    ) -> dict[str, Measured]:
        """Measures every client on each test set. The results are in the order of its `held`."""
        most = max(len(test.holdings.sizes) for test in tests.values())
        only_tested = jnp.arange(len(self.clients.sizes), most)
        shapes = jax.eval_shape(lambda: take_rows(self._plain_group(seen[:1]), 0))
        scorers = {
            purpose: _Scorer.of(partial(self._measure_batch, task), test, batch_size)
            for purpose, test in tests.items()
        }
        measured = {purpose: scorer.blank(shapes) for purpose, scorer in scorers.items()}
        measured = self._add(scorers, jnp.append(seen, only_tested), measured, unseen=False)
        if unseen is not None:
            measured = self._add(scorers, unseen, measured, unseen=True)
        return measured

    def _add(
        self,
        scorers: Mapping[str, "_Scorer"],
        ids: jax.Array,
        measured: dict[str, Measured],
        *,
        unseen: bool,
    ) -> dict[str, Measured]:
        size = self._group_size(len(ids)) if unseen or self.traits.adapts else 1
        groups = jnp.pad(ids, (0, -len(ids) % size), constant_values=-1).reshape(-1, size)

        def add_group(number: jax.Array, measured: dict[str, Measured]) -> dict[str, Measured]:
            group = self.of_group(groups[number], unseen=unseen)

            def add_client(place: jax.Array, measured: dict[str, Measured]) -> dict[str, Measured]:
                own = take_rows(group, place)
                variables = optax.tree.where(own.is_known, own.variables, self.state.variables)
                own, client = own._replace(variables=variables), groups[number, place]
                return {name: scorers[name].add(own, client, measured[name]) for name in measured}

            return jax.lax.fori_loop(0, size, add_client, measured)

        return jax.lax.fori_loop(0, len(groups), add_group, measured)

    def _measure_batch(self, task: Task, own: OwnModel, batch: PyTree, mask: jax.Array) -> Measured:
        return measure(task, self.outputs(own, batch["x"], mask), batch["y"])

    def _plain_group(self, ids: jax.Array) -> OwnModel:
        """Returns the same shapes as `of_group`, without a trace of any training."""
        return replace(self, traits=self.traits._replace(adapts=False)).of_group(ids, unseen=False)

    def _group_size(self, count: int) -> int:
        room = min(_GROUP, _GROUP_BYTES // count_bytes(self.state.variables))
        return even_size(count, max(2, self.chunk, room))

    def _with_memory(self, memory: PyTree) -> State:
        return replace(self.state, **dict.fromkeys(TABLES) | {"client_memory": memory})


@dataclass(frozen=True)
class _Scorer:
    """Measures one client after another on a test set, into one row for each of its samples."""

    of_batch: Callable[[OwnModel, jax.Array, jax.Array], Measured]
    holdings: Clients
    batch_size: int

    @classmethod
    def of(
        cls, measure_batch: Callable[..., Measured], test: ClientSamples, batch_size: int
    ) -> "_Scorer":
        held, count = test.holdings.held, len(test.holdings.sizes)

        @jax.jit  # Finding the shapes and running the loops share one trace.
        def of_batch(own: OwnModel, places: jax.Array, mask: jax.Array) -> Measured:
            return measure_batch(own, take_rows(test.samples, held[places]), mask)

        # A smaller batch for small clients, so that padding adds little.
        return cls(of_batch, test.holdings, min(batch_size, max(1, len(held) // (4 * count))))

    def blank(self, own: OwnModel) -> Measured:
        shapes = jax.eval_shape(self.of_batch, own, *batch_positions(0, self.batch_size, 1))
        length = len(self.holdings.held)
        return jax.tree.map(lambda rows: jnp.zeros((length, *rows.shape[1:]), rows.dtype), shapes)

    def add(self, own: OwnModel, client: jax.Array, measured: Measured) -> Measured:
        is_here = (client >= 0) & (client < len(self.holdings.sizes))
        size = jnp.where(is_here, self.holdings.sizes[client], 0)

        def add_batch(number: jax.Array, measured: Measured) -> Measured:
            positions, mask = batch_positions(number, self.batch_size, size)
            places = self.holdings.starts[client] + positions
            written = jnp.where(mask, places, len(self.holdings.held))  # Padding is dropped.
            return jax.tree.map(
                lambda rows, new: rows.at[written].set(new, mode="drop"),
                measured,
                self.of_batch(own, places, mask),
            )

        return jax.lax.fori_loop(0, count_batches(size, self.batch_size), add_batch, measured)
