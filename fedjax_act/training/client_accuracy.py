"""Each client's accuracy on test images like its own, and how it varies across clients."""

from collections.abc import Callable
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from fedjax_act.config.options import Config
from fedjax_act.data.batching import mean_over_batches
from fedjax_act.data.clients import Clients, held_classes
from fedjax_act.data.dataset import Dataset
from fedjax_act.data.partitions.natural import natural_split
from fedjax_act.data.tables import packed
from fedjax_act.federated.classifier import batch_scores
from fedjax_act.federated.loss import Variables
from fedjax_act.trees import PyTree, take_rows

_LEAST_DRAWN = 200  # test images for a client with a model of its own


class ClientTests(NamedTuple):
    """One of these says what each client is tested on."""

    held_classes: jax.Array | np.ndarray | None = None  # its classes' accuracies, in this mix
    rows: Clients | None = None  # these test images


def client_tests(config: Config, dataset: Dataset, clients: Clients, personal: bool) -> ClientTests:
    """`personal` says whether each client has a model of its own."""
    if config.clients == 1:
        return ClientTests()
    if config.has_natural_clients and "client" in dataset.test:
        owners = dataset.test["client"]
        return ClientTests(rows=natural_split(owners, clients=int(owners.max()) + 1))
    labels, held = dataset.train["y"], held_classes(clients, dataset.train["y"])
    if personal:
        return ClientTests(rows=_draw_like(held, config.clients, dataset.test["y"]))
    # A length that no seed changes, so that runs share a compilation.
    most = max(len(held), min(len(labels), config.clients * len(dataset.class_names)))
    return ClientTests(held_classes=np.pad(held, ((0, most - len(held)), (0, 0))).astype(np.int32))


def by_class_mix(held: PyTree, class_accuracies: jax.Array, clients: int) -> jax.Array:
    """A class without test images is NaN, and is left out."""
    owners, accuracies = held[:, 0], class_accuracies[held[:, 1]]
    counts = jnp.where(jnp.isnan(accuracies), 0.0, held[:, 2])
    right = jax.ops.segment_sum(counts * jnp.nan_to_num(accuracies), owners, clients)
    return right / jax.ops.segment_sum(counts, owners, clients)


def by_own_rows(
    model: nn.Module,
    variables_of: Callable[[jax.Array], Variables],
    test: PyTree,
    rows: Clients,
    batch_size: int,
) -> jax.Array:
    table = packed(rows.table)
    positions = jnp.arange(table.capacity)

    def accuracy(client: jax.Array) -> jax.Array:
        variables = variables_of(client)

        def batch_mean(positions: jax.Array, mask: jax.Array) -> jax.Array:
            own = table.rows[table.starts[client] + positions]
            return batch_scores(model, variables, take_rows(test, own), mask)["accuracy"]

        size = min(batch_size, table.capacity, _LEAST_DRAWN // 4)
        return mean_over_batches(batch_mean, positions, rows.sizes[client], size)

    return jax.lax.map(accuracy, jnp.arange(len(rows.sizes)))


def spread(accuracies: jax.Array) -> dict[str, jax.Array]:
    """Over the clients that have test images; the others are NaN, which sorts last."""
    tenth = -(-jnp.isfinite(accuracies).sum() // 10)
    return {
        "client_accuracy_mean": jnp.nanmean(accuracies),
        "client_accuracy_deviation": jnp.nanstd(accuracies),
        "client_accuracy_worst_tenth": jnp.sort(accuracies).mean(
            where=jnp.arange(len(accuracies)) < tenth
        ),
    }


def _draw_like(held: np.ndarray, clients: int, labels: np.ndarray) -> Clients:
    """Test rows in each client's mix of classes. A class is used up before a row comes again."""
    size = max(_LEAST_DRAWN, len(labels) // clients)
    pools = {label: np.flatnonzero(labels == label) for label in np.unique(labels)}
    held, used, holdings = held[np.isin(held[:, 1], labels)], dict.fromkeys(pools, 0), []
    for own in np.split(held, np.searchsorted(held[:, 0], np.arange(1, clients))):
        edges = np.rint(size * own[:, 2].cumsum() / max(own[:, 2].sum(), 1)).astype(int)
        drawn = []
        for label, amount in zip(own[:, 1], np.diff(edges, prepend=0), strict=True):
            drawn.append(pools[label][(used[label] + np.arange(amount)) % len(pools[label])])
            used[label] += amount
        holdings.append(np.concatenate(drawn) if drawn else [])
    return Clients.from_indices(holdings)
