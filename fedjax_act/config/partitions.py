"""The ways to divide data among clients that `--partition` names."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from fedjax_act.config import checks
from fedjax_act.config.registry import Entry
from fedjax_act.data.clients import Clients
from fedjax_act.data.dataset import Dataset
from fedjax_act.data.partitions.by_class import class_dirichlet_split
from fedjax_act.data.partitions.by_client import dirichlet_split
from fedjax_act.data.partitions.few_classes import check_few_classes, few_classes_split
from fedjax_act.data.partitions.natural import natural_split
from fedjax_act.data.partitions.shards import check_shards, shard_split
from fedjax_act.data.partitions.unskewed import iid_split, quantity_split
from fedjax_act.errors import InputError, check_choice


@dataclass(frozen=True)
class Partition:
    """A split, and what the rest of a run needs to know of it.

    Attributes:
        split: Gets a key, the labels (or the owners, if it is `natural`) and `clients`.
        description: For titles. Options go in braces.
        even: Whether the largest client's size is the same under every seed.
        natural: Whether the data names its own clients.
        check: Gets a config and the data, and raises if no such split exists.
    """

    split: Entry
    description: str
    even: bool = False
    natural: bool = False
    check: Callable[[Any, Dataset], None] = lambda config, dataset: None

    @property
    def options(self) -> dict[str, str]:
        return self.split.options


def _natural(key: jax.Array, owners: np.ndarray, clients: int) -> Clients:
    return natural_split(owners, clients=clients)


def _enough_classes(config: Any, dataset: Dataset) -> None:
    labels = dataset.train["y"]
    check_few_classes(labels, config.clients, config.classes_per_client, config.min_client_size)


def _enough_for_shards(config: Any, dataset: Dataset) -> None:
    samples = len(dataset.train["y"])
    check_shards(samples, config.clients, config.shards_per_client, config.min_client_size)


_SIZED = {"min_size": "min_client_size"}
_SKEWED = {"alpha": "alpha", **_SIZED}
PARTITIONS = {
    "dirichlet": Partition(Entry(dirichlet_split, **_SKEWED), "alpha {alpha:g}", even=True),
    "class-dirichlet": Partition(
        Entry(class_dirichlet_split, **_SKEWED), "alpha {alpha:g} by class"
    ),
    "iid": Partition(Entry(iid_split, **_SIZED), "iid split", even=True),
    "classes": Partition(
        Entry(few_classes_split, classes_per_client="classes_per_client", **_SIZED),
        "{classes_per_client} classes each",
        check=_enough_classes,
    ),
    "shards": Partition(
        Entry(shard_split, shards_per_client="shards_per_client", **_SIZED),
        "{shards_per_client} shards each",
        check=_enough_for_shards,
    ),
    "quantity": Partition(Entry(quantity_split, **_SKEWED), "sizes skewed by alpha {alpha:g}"),
    "natural": Partition(Entry(_natural), "natural split", even=True, natural=True),
}


def check_partition(flag: str, value: Any) -> str:
    """A file need not exist: a run's config must still open after it has moved."""
    if isinstance(value, os.PathLike) or str(value).lower().endswith(".json"):
        return checks.path(flag, value)
    try:
        return check_choice(flag, value, PARTITIONS)
    except InputError as error:
        raise InputError(f"{error} Your own goes in as FILE.json.") from None
