"""A run's `partition.json`: which rows each client holds, and of which classes."""

import json
import math
from pathlib import Path
from typing import Any

import numpy as np

from fedjax_act.data.clients import Clients, class_counts, held_classes, holdings_of
from fedjax_act.data.dataset import Dataset, in_train
from fedjax_act.errors import InputError
from fedjax_act.storage.run_folder import PARTITION, write_atomically

_SMALL_TABLE = 100_000  # counts


def write_partition(folder: Path, clients: Clients, dataset: Dataset, natural: bool) -> None:
    """Writes the file. Counts that are mostly 0 are listed, so that its size follows the data."""
    labels = dataset.strata()
    shape = len(clients.sizes), dataset.count_strata()
    content: dict[str, Any] = {"shape": shape}
    if shape[0] * shape[1] <= max(_SMALL_TABLE, 2 * len(labels)):
        content["class_counts"] = class_counts(clients, labels, shape[1])
    else:
        content["held_classes"] = held_classes(clients, labels)
    if dataset.held_out:
        content["holdout_seed"] = dataset.holdout_seed
    if natural:
        content["client_names"] = dataset.client_names[: shape[0]]
    content["rows"] = list(map(np.flatnonzero(in_train(dataset)).take, holdings_of(clients)))
    text = json.dumps(content, separators=(",", ":"), default=np.ndarray.tolist)
    write_atomically(folder / PARTITION, f"{text}\n".encode())


def read_client_names(folder: Path) -> list[str]:
    """Returns the clients' names in the order of their numbers. It is empty if they have none."""
    path = folder / PARTITION
    try:
        return list(map(str, json.loads(path.read_bytes()).get("client_names", [])))
    except FileNotFoundError:
        return []
    except (ValueError, AttributeError, TypeError):
        raise InputError(f"{path} is damaged. Put back a good copy.") from None


def read_class_counts(folder: Path, most_clients: int = 2000) -> np.ndarray | None:
    """Returns [clients, classes], or None for a damaged file. Many clients are thinned out."""
    try:
        content = json.loads((folder / PARTITION).read_bytes())
        if "class_counts" in content:
            counts = np.array(content["class_counts"], float)
        else:
            clients, classes = content["shape"]
            step = math.ceil(clients / most_clients)
            held = np.array(content["held_classes"], int)
            owners, labels, amounts = held[held[:, 0] % step == 0].T
            counts = np.zeros((math.ceil(clients / step), classes))
            counts[owners // step, labels] = amounts
    except (OSError, ValueError, LookupError, TypeError, ArithmeticError):
        return None
    return counts if counts.ndim == 2 and counts.size and np.isfinite(counts).all() else None
