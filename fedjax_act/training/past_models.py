"""The models from which an asynchronous run's jobs have started, between its compiled rounds.

A run donates no state, so a ring inside the state would be copied whole in every round. Instead,
`State.past_models` is a dict from each version that is still needed to that round's own arrays,
and a round gets only those that its replies need. A checkpoint holds the dict as one stack.
"""

from collections.abc import Callable
from dataclasses import replace

import jax
import numpy as np

from fedjax_act.federated.schedule.scheduler import PastModels, model_of
from fedjax_act.federated.state import State
from fedjax_act.trees import PyTree

Fetch = Callable[[PyTree], PyTree]  # brings arrays from the devices to the host


def by_version(stored: State) -> State:
    """Returns a checkpoint's state with its past models in a dict."""
    if stored.past_models is None:
        return stored
    versions, models = stored.past_models
    kept = {
        int(version): jax.tree.map(lambda stack, row=row: stack[row], models)
        for row, version in enumerate(versions)
    }
    return replace(stored, past_models=kept)


def stacked(fetched: State) -> State:
    """Undoes `by_version`, for a state on the host."""
    if not isinstance(fetched.past_models, dict):
        return fetched
    versions = sorted(fetched.past_models)
    models = jax.tree.map(lambda *rows: np.stack(rows), *map(fetched.past_models.get, versions))
    return replace(fetched, past_models=PastModels(np.array(versions, np.int32), models))


def for_round(state: State, fetch: Fetch) -> State:
    """Returns the state that a round takes, with a past model for each of its due jobs."""
    if state.past_models is None:
        return state
    versions, kept = state.schedule.due.versions, state.past_models
    newest = kept[max(kept)]  # It stands in where a place has no job.
    models = [kept.get(version, newest) for version in fetch(versions).tolist()]
    return replace(state, past_models=PastModels(versions, models))


def after_round(before: State, after: State, fetch: Fetch) -> State:
    """Returns a round's result with its own model, and those past ones that jobs still need."""
    if before.past_models is None:
        return after
    schedule = after.schedule
    round, *versions = fetch((after.round, schedule.due.versions, schedule.at_work.versions))
    needed = set(np.concatenate(versions).tolist())
    kept = {version: model for version, model in before.past_models.items() if version in needed}
    return replace(after, past_models=kept | {int(round): model_of(after)})
