"""Putting given weights into a model's layout."""

import itertools
import re
from collections.abc import Iterator
from typing import Any

import flax.linen as nn
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from fedjax_act.config.form import Form
from fedjax_act.data.sources.labels import some
from fedjax_act.errors import InputError
from fedjax_act.federated.loss import Variables
from fedjax_act.nn.flattening import Path, flattened_readers, from_torch_order
from fedjax_act.storage.weights import Weights

_TORCH_HEADS = ("fc", "classifier")


def fit_weights(
    weights: Weights,
    model: nn.Module,
    shapes: Variables,
    form: Form,
    head: Path,
    class_names: tuple[str, ...],
) -> tuple[Variables, str | None]:
    """Returns the model's variables, and why its `head` is not among them, if it is not."""
    found = _arrays_by_path(weights, flatten_dict(dict(shapes)), head)
    if weights.from_torch:
        readers = flattened_readers(model, shapes, form.shape)
        for path, array in found.items():
            channels = readers.get(tuple(map(str, path)))
            if channels and array.ndim and len(array) % channels == 0:
                found[path] = from_torch_order(array, channels)
    body = {path: array for path, array in found.items() if path[1:-1] != head}
    head_sizes = {found[path].shape[-1] for path in found.keys() - body if found[path].ndim}
    if other_sizes := head_sizes - {form.outputs}:
        classes = f"{other_sizes.pop():,} classes"
    elif not weights.has_head:
        return unflatten_dict(body), f"only its encoder is read, so {'/'.join(head)} starts afresh."
    elif weights.class_names not in (None, list(class_names)):
        classes = some(weights.class_names or ["no classes"])
    else:
        return unflatten_dict(found), None
    return unflatten_dict(body), f"its head is for {classes}, so {'/'.join(head)} starts afresh."


def _arrays_by_path(weights: Weights, wanted: dict[Any, Any], head: Path) -> dict[Any, np.ndarray]:
    """Refuses any array that is missing, left over or of another shape, but for the head's."""
    matches = [_match(spelling, wanted, head) for spelling in _spellings(list(weights.arrays))]
    names = max(matches, key=len)
    found, misshapen = {}, []
    for path, name in names.items():
        found[path] = array = weights.arrays[name].astype(wanted[path].dtype, copy=False)
        shape = wanted[path].shape
        other_classes = path[1:-1] == head and array.shape[:-1] == shape[:-1]
        if array.shape != shape and not other_classes:
            misshapen.append(f"{'/'.join(path)} is {array.shape}, and the model's {shape}")
        elif path[0] == "params" and not np.isfinite(array).all():
            misshapen.append(f"{'/'.join(path)} is not finite")
    problems = misshapen[:3]
    needed = [path for path in wanted if weights.has_head or path[1:-1] != head]
    if lacking := ["/".join(path) for path in needed if path not in names]:
        problems.insert(0, f"it lacks {some(lacking)}")
    if surplus := sorted(weights.arrays.keys() - set(names.values())):
        problems.append(f"the model has no {some(surplus)}")
    if problems:
        raise InputError(
            f"{'; '.join(problems)}. Give the --model, --width and --norm that it has."
        )
    return found


def _spellings(names: list[str]) -> Iterator[dict[Path, str]]:
    """Yields the names by their parts: whole, and then without each prefix that all share.

    A prefix such as "model." stands first, or after the name of the collection.
    """
    parts = {name: _parts(name) for name in names}
    for start in (0, 1):
        columns = zip(*(own[start:] for own in parts.values()), strict=False)
        shared = list(itertools.takewhile(lambda column: len(set(column)) == 1, columns))
        for end in range(start, start + len(shared) + 1):
            yield {own[:start] + own[end:]: name for name, own in parts.items()}


def _match(given: dict[Path, str], wanted: dict[Any, Any], head: Path) -> dict[Any, str]:
    """Returns the given name of each path that has one."""
    unused = dict(given)
    names = {}
    for path in wanted:
        candidates = [path, path[1:]]
        if path[1:-1] == head:
            candidates += [(path[0], alias, path[-1]) for alias in _TORCH_HEADS]
        for candidate in candidates:
            if name := unused.pop(_parts("/".join(candidate)), None):
                names[path] = name
                break
    return names


def _parts(name: str) -> Path:
    return tuple(re.split(r"[./_]", name.replace("batch_stats", "statistics")))
