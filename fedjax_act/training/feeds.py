"""How a compiled round gets its samples and its clients' state, and the usual way to do that."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from fedjax_act.data.clients import Clients, with_room
from fedjax_act.federated.state import RoundInfo, State
from fedjax_act.storage.client_rows import dense
from fedjax_act.training.experiment import Experiment, RunInputs
from fedjax_act.training.placement import Placement
from fedjax_act.trees import PyTree, take_rows


class PlacedRun(NamedTuple):
    """One run's arguments to a round, on the devices."""

    state: State
    inputs: RunInputs


class Trained(NamedTuple):
    """One run's result of a round, on the devices."""

    state: State
    info: RoundInfo


class Feed(ABC):
    """A feed keeps the data and the clients' state, and hands each round what it needs.

    Attributes:
        on_device: The splits that are on the local device, by their role.
        on_host: Stand-ins for the others, which compiled code reads from the host.
        most_runs: How many runs can share a round, or None for any number.
    """

    on_device: dict[str, PyTree]
    on_host: dict[str, PyTree]
    most_runs: int | None = None

    def __init__(self, placement: Placement) -> None:
        self._placement = placement
        self._frozen: PyTree = None  # on the devices, once for all runs

    @abstractmethod
    def place(self, state: State, inputs: RunInputs, rounds: int) -> PlacedRun:
        """Puts a stored state on the devices, for a run of so many rounds."""

    @abstractmethod
    def round_of(self, experiment: Experiment) -> Callable[..., PyTree]:
        """Returns the function to compile."""

    @abstractmethod
    def arguments(self, runs: Sequence[PlacedRun], width: int) -> tuple[Any, ...]:
        """Returns that function's arguments, for the first `width` of the runs."""

    @abstractmethod
    def results(self, runs: Sequence[PlacedRun], outputs: PyTree) -> list[Trained]:
        """Returns what that function's outputs mean for the runs that it trained."""

    def data_bytes(self, arguments: tuple[Any, ...]) -> int:
        """Returns the memory that samples take on a device during a round."""
        return sum(leaf.nbytes for leaf in jax.tree.leaves(self.on_device))

    def first_stored(self, state: State) -> State:
        """Returns the experiment's initial state, or its shapes, as a checkpoint holds it."""
        return state

    def to_host(self, state: State) -> State:
        """Returns the state as NumPy arrays, with the key as its bits."""
        return self._placement.fetch(with_plain_key(state))

    def forget_before(self, state: State) -> None:  # noqa: B027
        """Frees whatever only a run's earlier states need."""

    def before_test(self, state: State) -> State:
        """Returns the state to pass to a compiled test."""
        return state

    def inside_test(self, state: State) -> State:
        """Returns the whole state inside a compiled test, given what `before_test` passed."""
        return state

    def _placed(self, state: State, inputs: RunInputs) -> PlacedRun:
        frozen, inputs = _frozen_apart(inputs)
        if self._frozen is None:
            self._frozen = self._placement.everywhere(frozen)
        state, inputs = self._placement.everywhere((state, inputs))
        state = replace(state, key=jax.random.wrap_key_data(state.key))
        return PlacedRun(state, _with_frozen(inputs, self._frozen))


class DeviceFeed(Feed):
    """Keeps all samples and all clients' state on the devices, where a round picks its own."""

    def __init__(self, experiment: Experiment, placement: Placement) -> None:
        super().__init__(placement)
        self._clients = experiment.config.clients
        tests = experiment.dataset.splits
        self._train = placement.everywhere(tests.pop("train"))
        self.on_device = {"train": placement.local(self._train), **jax.device_put(tests)}
        self.on_host = {}

    def place(self, state: State, inputs: RunInputs, rounds: int) -> PlacedRun:
        return self._placed(dense(state, self._clients), inputs)

    def round_of(self, experiment: Experiment) -> Callable[..., PyTree]:
        return partial(side_by_side, experiment.round)

    def arguments(self, runs: Sequence[PlacedRun], width: int) -> tuple[Any, ...]:
        filled = list(runs[:width])
        filled += [runs[-1]] * (width - len(filled))  # A shorter list would compile again.
        return filled, self._train

    def results(self, runs: Sequence[PlacedRun], outputs: PyTree) -> list[Trained]:
        return [Trained(*output) for output in outputs[: len(runs)]]


def side_by_side(
    round: Callable[..., tuple[State, RoundInfo]], runs: list[PlacedRun], data: PyTree
) -> list[tuple[State, RoundInfo]]:
    """Runs one round of each run, under `vmap`."""
    if len(runs) == 1:
        return [round(*runs[0], data)]
    frozen, _ = _frozen_apart(runs[0].inputs)
    own = [PlacedRun(run.state, _frozen_apart(run.inputs)[1]) for run in runs]
    stacked = jax.tree.map(_stack, *own, is_leaf=lambda node: isinstance(node, Clients))
    results = jax.vmap(lambda run: round(run.state, _with_frozen(run.inputs, frozen), data))(
        stacked
    )
    return [take_rows(results, number) for number in range(len(runs))]


def with_plain_key(state: State) -> State:
    return replace(state, key=jax.random.key_data(state.key))


def _frozen_apart(inputs: RunInputs) -> tuple[PyTree, RunInputs]:
    """Returns LoRA's frozen weights, which runs share, and the inputs without them."""
    own = dict(inputs.hyperparameters)
    return own.pop("frozen", None), inputs._replace(hyperparameters=own)


def _with_frozen(inputs: RunInputs, frozen: PyTree) -> RunInputs:
    if frozen is None:
        return inputs
    return inputs._replace(hyperparameters=inputs.hyperparameters | {"frozen": frozen})


def _stack(*nodes: Any) -> PyTree:
    if isinstance(nodes[0], Clients):  # Only they can differ in shape between runs.
        capacity = max(clients.capacity for clients in nodes)
        held = max(len(clients.held) for clients in nodes)
        nodes = tuple(with_room(clients, capacity=capacity, held=held) for clients in nodes)
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *nodes)
