"""What a run keeps of its last test: each client's scores, and how much luck of the draw they hold.

The luck is measured by a jackknife. The test samples are dealt into blocks, and each score is
computed again without each block. Runs on the same samples have the same blocks, so a report can
tell how much a difference between two runs depends on the samples, without the data or the task.
"""

import math
import zlib
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from fedjax_act.data.dataset import Dataset
from fedjax_act.training.client_tests import ClientTest
from fedjax_act.training.experiment import Experiment
from fedjax_act.training.scoring import Scoring, clients_mean

_BLOCKS = 32


def describe_last_test(experiment: Experiment, scoring: Scoring, round: int) -> dict[str, Any]:
    """Returns the content of `last-test.json`."""

    def of_clients(subsets: np.ndarray) -> dict[str, np.ndarray]:
        values = scoring.of_clients_on("test", subsets)
        return {name: np.array(list(map(clients_mean, each))) for name, each in values.items()}

    dataset = scoring.dataset
    content: dict[str, Any] = {
        "round": round,
        "server": _jackknife(dataset, "test", partial(scoring.of_server_on, "test")),
    }
    if test := scoring.client_tests.get("test"):
        content["clients"] = _jackknife(dataset, test.split, of_clients)
        content["each_client"] = _describe_clients(experiment, test) | {
            "scores": {name: _strict(each) for name, each in scoring.all_clients_results.items()}
        }
    return content


def blocks_of(samples: int) -> np.ndarray:
    """Returns the block of each of so many test samples."""
    return np.random.RandomState(0).permutation(samples) % _BLOCKS


def _jackknife(
    dataset: Dataset, split: str, score: Callable[[np.ndarray], dict[str, np.ndarray]]
) -> dict[str, Any]:
    samples = len(dataset.splits[split]["y"])
    blocks = blocks_of(samples)
    # A single sample leaves nothing to score.
    without = score(blocks != np.unique(blocks)[:, None]) if samples > 1 else {}
    return {
        "samples": samples,
        "checksum": zlib.crc32(np.ascontiguousarray(dataset.splits[split]["x"]).data),
        "drawn_share": _drawn_share(dataset, split),
        "without_block": {name: _strict(values) for name, values in without.items()},
    }


def _drawn_share(dataset: Dataset, split: str) -> float | None:
    """Returns the split's share of the samples that the seed drew it from, or None."""
    sizes = {role: len(part["y"]) for role, part in dataset.splits.items()}
    if split == "client_test":
        return sizes[split] / (sum(sizes.values()) - sizes["test"])
    if dataset.held_out and dataset.test_is_drawn:
        return sizes[split] / sum(sizes.values())
    return None


def _describe_clients(experiment: Experiment, test: ClientTest) -> dict[str, Any]:
    dataset, ids, count = experiment.dataset, test.owners.ids, test.owners.count
    trained = np.asarray(experiment.clients.sizes)
    if experiment.config.method.centralized and "client" in dataset.train:
        trained = np.bincount(dataset.train["client"])  # what each gave to the pooled data
    described: dict[str, Any] = {
        "train_samples": np.pad(trained, (0, count))[:count].tolist(),
        "test_samples": np.bincount(ids, minlength=count).tolist(),
    }
    if dataset.client_names and (test.mix is None or experiment.config.has_natural_clients):
        described["names"] = list(dataset.client_names[:count])
    if len(experiment.unseen_ids):
        described["unseen"] = np.isin(np.arange(count), experiment.unseen_ids).astype(int).tolist()
    if len(dataset.class_names) == 2:
        positive = dataset.splits[test.split]["y"][test.rows] == 1
        described["test_positives"] = np.bincount(ids[positive], minlength=count).tolist()
    return described


def _strict(values: np.ndarray) -> list[float | None]:
    """Returns the values as strict JSON can hold them, with the digits of a float32."""
    return [float(f"{value:.8g}") if math.isfinite(value) else None for value in values.tolist()]
