"""Training only some of the parameters. The round never sees the others."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase

import jax
import jax.numpy as jnp
from flax.traverse_util import flatten_dict, unflatten_dict
from jax.typing import ArrayLike

from fedjax_act.data.clients import Cohort
from fedjax_act.errors import InputError
from fedjax_act.federated.algorithm import Algorithm, RoundInfo, State
from fedjax_act.federated.loss import Loss, Variables
from fedjax_act.trees import PyTree


def split_frozen(variables: Variables, patterns: Sequence[str]) -> tuple[Variables, PyTree]:
    """The variables without the frozen parameters, and those by path.

    A later pattern overrules an earlier one, and one that starts with "!" thaws.
    """
    if not patterns:
        return variables, {}
    params = flatten_dict(variables["params"])
    is_frozen = dict.fromkeys(params, patterns[0].startswith("!"))
    for pattern in patterns:
        if not (fitting := [path for path in params if _matches(path, pattern.lstrip("!"))]):
            layers = sorted({str(path[0]) for path in params})
            raise InputError(f"no parameter fits {pattern!r}. The layers are {', '.join(layers)}.")
        is_frozen |= dict.fromkeys(fitting, not pattern.startswith("!"))
    if all(is_frozen.values()):
        raise InputError("every parameter is frozen, so nothing would train.")
    trained = unflatten_dict({path: leaf for path, leaf in params.items() if not is_frozen[path]})
    return {**variables, "params": trained}, {p: leaf for p, leaf in params.items() if is_frozen[p]}


def with_frozen(
    make: Callable[[Loss], Algorithm], loss: Loss, patterns: Sequence[str]
) -> Algorithm:
    """`make(loss)` on the parameters that train. The state still holds the whole model."""

    def whole(variables: Variables, frozen: PyTree) -> Variables:
        return {**variables, "params": unflatten_dict(flatten_dict(variables["params"]) | frozen)}

    def apart(state: State) -> tuple[Algorithm, State, PyTree]:
        trained, frozen = split_frozen(state.variables, patterns)
        algorithm = make(lambda variables, *rest: loss(whole(variables, frozen), *rest))
        return algorithm, replace(state, variables=trained), frozen

    def init(key: jax.Array, variables: Variables, *, clients: int | None = None) -> State:
        trained, frozen = split_frozen(variables, patterns)
        state = make(loss).init(key, trained, clients=clients)
        return replace(state, variables=whole(state.variables, jax.tree.map(jnp.array, frozen)))

    def step(state: State, data: PyTree, cohort: Cohort) -> tuple[State, RoundInfo]:
        algorithm, state, frozen = apart(state)
        state, info = algorithm.step(state, data, cohort)
        return replace(state, variables=whole(state.variables, frozen)), info

    def client_models(state: State, data: PyTree, cohort: Cohort) -> Variables:
        algorithm, state, frozen = apart(state)
        stacked = jax.tree.map(lambda leaf: leaf[None].repeat(len(cohort.ids), 0), frozen)
        return whole(algorithm.client_models(state, data, cohort), stacked)

    def personal(state: State, client: ArrayLike) -> Variables:
        algorithm, state, frozen = apart(state)
        return whole(algorithm.personal(state, client), frozen)

    return Algorithm(init=init, step=step, client_models=client_models, personal=personal)


def _matches(path: tuple[str, ...], pattern: str) -> bool:
    """A layer's name covers all inside it. PyTorch's dots count as this package's _ and /."""
    name, pattern = (text.replace(".", "/").replace("_", "/") for text in ("/".join(path), pattern))
    return fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}/*")
