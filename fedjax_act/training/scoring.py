"""From what the device measured of each sample to the metrics of the server and of each client."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import jax
import numpy as np

from fedjax_act.data.dataset import Dataset
from fedjax_act.tasks.evaluation import Measured, by_group
from fedjax_act.tasks.groups import Groups
from fedjax_act.tasks.scores import UNSEEN_STATISTICS, Line, Score, scores_of
from fedjax_act.tasks.task import LOSS, Task, metrics_of
from fedjax_act.training.client_tests import ClientTest

_WEIGHTS_AT_ONCE = 2**20


class Tested(NamedTuple):
    """What the device hands over of a test."""

    server: dict[str, Measured]  # of the server's model, by split
    clients: dict[str, Measured]  # of personal models, by the purpose of their `ClientTest`
    logged: dict[str, jax.Array]  # further values for the round's line


@dataclass(frozen=True)
class Scoring:
    """The scoring of one test, on the host. `client_tests` are for "test" and "validation".

    The `unseen` clients are scored apart, and have NaN among the clients' values.
    """

    task: Task
    dataset: Dataset
    client_tests: Mapping[str, ClientTest]
    tested: Tested
    unseen: np.ndarray

    def line(self) -> Line:
        """Returns what the test adds to its round's line of metrics."""
        scores = scores_of(self.task)
        line = {scores[name].test_key: value for name, value in self.of_server("test").items()}
        if "validation" in self.tested.server:
            for name, value in self.of_server("validation").items():
                line[scores[name].validation_key] = value
        if "test" in self.client_tests:
            for name, values in self.clients_results.items():
                line |= _spread(scores[name], values)
        for statistic, results in self.unseen_results.items():
            for name, values in results.items():
                line[scores[name].client_key(statistic)] = clients_mean(values)
        if "validation" in self.client_tests:
            for name, values in self._of_seen(self._of_clients_steadied("validation")).items():
                line[scores[name].of_clients.validation_key] = clients_mean(values)
        # The device's own precision, in which `evaluate` gives the same values.
        return {key: float(np.float32(value)) for key, value in (line | self.tested.logged).items()}

    @cached_property
    def clients_results(self) -> dict[str, np.ndarray]:
        """Each metric's value for each client. It is NaN where it is undefined."""
        return self._of_seen(self.all_clients_results)

    @cached_property
    def unseen_results(self) -> dict[str, dict[str, np.ndarray]]:
        """The unseen clients' values with the server's model, and with any own ones."""
        if not len(self.unseen):
            return {}
        with_servers = replace(self, tested=self.tested._replace(clients={}))
        found = [with_servers.all_clients_results]
        if self.tested.clients:
            found.append(self.all_clients_results)
        return {
            statistic: {name: values[self.unseen] for name, values in results.items()}
            for statistic, results in zip(UNSEEN_STATISTICS, found, strict=False)
        }

    @cached_property
    def all_clients_results(self) -> dict[str, np.ndarray]:
        """Those values with the unseen clients' too, once they have adapted."""
        return self._of_clients_steadied("test")

    def _of_seen(self, results: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        def of_seen(values: np.ndarray) -> np.ndarray:
            return np.where(np.isin(np.arange(values.shape[-1]), self.unseen), np.nan, values)

        return {name: of_seen(values) for name, values in results.items()}

    def of_server(self, split: str) -> dict[str, float]:
        """Returns the metrics of the server's model on a split."""
        labels = self.dataset.splits[split]["y"]
        everyone = Groups.single(len(labels))
        values = by_group(metrics_of(self.task), self.tested.server[split], labels, everyone)
        return {name: float(each[0]) for name, each in values.items()}

    def of_server_on(self, split: str, subsets: np.ndarray) -> dict[str, np.ndarray]:
        """Returns those metrics on each of the `subsets`, which are masks of the split's rows."""
        labels = self.dataset.splits[split]["y"]
        everyone = Groups.single(len(labels))
        values = self._on_subsets(self.tested.server[split], labels, everyone, subsets)
        return {name: each[:, 0] for name, each in values.items()}

    def of_clients(self, purpose: str) -> dict[str, np.ndarray]:
        """Returns each client's metrics on its samples."""
        owners = self.client_tests[purpose].owners
        values = by_group(metrics_of(self.task), *self._clients_samples(purpose), owners)
        # NaN means undefined, and would take a client whose model has blown up out of the mean.
        has_samples = np.bincount(owners.ids, minlength=owners.count) > 0
        values[LOSS] = np.where(has_samples & np.isnan(values[LOSS]), np.inf, values[LOSS])
        return values

    def of_clients_on(self, purpose: str, subsets: np.ndarray) -> dict[str, np.ndarray]:
        """Returns those metrics, [subsets, clients], on each of these masks of the split's rows."""
        test = self.client_tests[purpose]
        samples = self._clients_samples(purpose)
        return self._of_seen(self._on_subsets(*samples, test.owners, subsets[:, test.rows]))

    def _clients_samples(self, purpose: str) -> tuple[Measured, np.ndarray]:
        """Returns what was measured of the clients' samples, and their labels."""
        test = self.client_tests[purpose]
        if purpose in self.tested.clients:
            measured = _take(self.tested.clients[purpose], np.arange(len(test.rows)))
        else:
            measured = _take(self.tested.server[test.split], test.rows)
        return measured, self.dataset.splits[test.split]["y"][test.rows]

    def _on_subsets(
        self, measured: Measured, labels: np.ndarray, groups: Groups, subsets: np.ndarray
    ) -> dict[str, np.ndarray]:
        """Scores many subsets in one call, as weightings, so that they share their sorting."""
        table = groups.count * len(self.dataset.class_names)
        at_once = max(1, _WEIGHTS_AT_ONCE // max(len(labels), table))
        found = []
        for start in range(0, len(subsets), at_once):
            weighted = replace(groups, weights=groups.weights * subsets[start : start + at_once])
            found.append(by_group(metrics_of(self.task), measured, labels, weighted))
        return {name: np.concatenate([each[name] for each in found]) for name in found[0]}

    def _of_clients_steadied(self, purpose: str) -> dict[str, np.ndarray]:
        """Where clients share a model and a split, a plain mean uses all samples of their classes.

        That leaves the clients' mean as it is, and takes the luck of the deal out of each one's.
        """
        values, test = self.of_clients(purpose), self.client_tests[purpose]
        if test.mix is None or purpose in self.tested.clients:
            return values
        labels = self.dataset.strata(test.split)
        classes = Groups(labels, np.ones(len(labels)), self.dataset.count_strata())
        for name, metric in metrics_of(self.task).items():
            if metric.is_plain_mean:
                by_class = classes.means(self.tested.server[test.split][name])
                values[name] = test.mix.owners.means(by_class[test.mix.classes])
        return values


def clients_mean(values: np.ndarray) -> float:
    """Returns the mean over the clients whose value is defined."""
    defined = values[~np.isnan(values)]
    return float(defined.mean()) if len(defined) else math.nan


def _spread(score: Score, values: np.ndarray) -> Line:
    """Returns the mean, the deviation and the worst tenth, over the clients that have a value."""
    worst_first = score.merit(np.sort(score.merit(values[~np.isnan(values)])))
    mean = clients_mean(values)
    with np.errstate(invalid="ignore"):  # A loss may be infinite.
        deviation = math.sqrt(clients_mean((worst_first - mean) ** 2))
    worst_tenth = worst_first[: math.ceil(len(worst_first) / 10)]
    return {
        score.client_key("mean"): mean,
        score.client_key("deviation"): deviation,
        score.client_key("worst_tenth"): clients_mean(worst_tenth),
    }


def _take(measured: Measured, rows: np.ndarray) -> Measured:
    return jax.tree.map(lambda leaf: leaf[rows], measured)
