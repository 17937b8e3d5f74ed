"""Letting each client keep some of its own samples to test and to validate on."""

from dataclasses import dataclass, replace

import numpy as np

from fedjax_act.data.dataset import Dataset, checksum, in_train, take_samples
from fedjax_act.data.memory import allocate_samples
from fedjax_act.errors import InputError

NOBODY = -1  # the owner of a sample that no client holds


@dataclass(frozen=True, kw_only=True)
class ClientTestedDataset(Dataset):
    """A data set that is divided among clients, each of which keeps samples to be tested on.

    Attributes:
        client_test: The clients' own test samples, where the source has a test split for the
            server. Otherwise it is None, and they are `test`.
    """

    client_test: dict[str, np.ndarray] | None = None

    @property
    def splits(self) -> dict[str, dict[str, np.ndarray]]:
        """Returns the splits that it has, the clients' own under "client_test"."""
        if self.client_test is None:
            return super().splits
        return super().splits | {"client_test": self.client_test}


def without_holdout(dataset: Dataset) -> Dataset:
    """Puts a test split that was cut from the source back among the training samples."""
    if not dataset.held_out or dataset.in_train is None:
        return dataset
    trains = dataset.in_train
    whole = {}
    for name, train in dataset.train.items():
        whole[name] = allocate_samples((len(trains), *train.shape[1:]), train.dtype)
        whole[name][trains], whole[name][~trains] = train, dataset.test[name]
    return replace(dataset, train=whole, in_train=None, source_checksum=checksum(dataset))


def with_client_tests(
    dataset: Dataset, owners: np.ndarray, test: float, validation: float, seed: int
) -> ClientTestedDataset:
    """Holds out the share `test` of each client's samples, and `validation` of its others."""
    labels = dataset.strata()
    random = np.random.RandomState(seed)
    is_tested = _share_of_each(labels, owners, test, random)
    is_validated = _share_of_each(labels, np.where(is_tested, NOBODY, owners), validation, random)
    trains = (owners != NOBODY) & ~is_tested & ~is_validated

    def part(chosen: np.ndarray, flag: str) -> dict[str, np.ndarray]:
        if not chosen.any():
            raise InputError(
                f"{flag} holds out no sample, since each client keeps one to train on and has no "
                "more. Use fewer --clients."
            )
        arrays = dataset.train | {"client": owners.astype(np.int32)}
        return {name: take_samples(array, np.flatnonzero(chosen)) for name, array in arrays.items()}

    kept = in_train(dataset).copy()
    kept[np.flatnonzero(kept)[~trains]] = False
    own_tests = part(is_tested, "--client-test")
    changed = {
        "train": part(trains, "--client-test"),
        "test" if dataset.held_out else "client_test": own_tests,
        "validation": part(is_validated, "--validation") if validation else None,
        "in_train": kept,
        "source_checksum": checksum(dataset),
    }
    return ClientTestedDataset(**vars(dataset) | changed)


def _share_of_each(
    labels: np.ndarray, owners: np.ndarray, share: float, random: np.random.RandomState
) -> np.ndarray:
    """Returns a mask of about that share of each owner's rows, spread evenly over its classes.

    An owner of several rows gives at least one, and keeps at least one.
    """
    held = np.zeros(len(labels), bool)
    if not share:
        return held
    order = np.lexsort((random.permutation(len(labels)), labels, owners))
    order = order[owners[order] != NOBODY]
    for rows in np.split(order, np.flatnonzero(np.diff(owners[order])) + 1):
        count = min(max(1, round(share * len(rows))), len(rows) - 1)
        if count > 0:
            places = (np.arange(count) + random.uniform()) * len(rows) / count
            held[rows[places.astype(int)]] = True
    return held
