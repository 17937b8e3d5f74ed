"""The clients: how the data is divided among them, and which of them take part in a round."""

import math
import os
from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from fractions import Fraction
from pathlib import Path
from typing import Any

import jax
import numpy as np

from fedjax_act.config import checks
from fedjax_act.config.options import AllOptions, Role, option
from fedjax_act.config.registry import Entry, Registry
from fedjax_act.config.user_code import UserCode
from fedjax_act.data.client_holdout import (
    NOBODY,
    ClientTestedDataset,
    with_client_tests,
    without_holdout,
)
from fedjax_act.data.clients import Clients, holdings_of, with_room
from fedjax_act.data.dataset import Dataset, checksum
from fedjax_act.data.fitting import encoded, fit_encoding
from fedjax_act.data.partitions.by_class import class_dirichlet_split
from fedjax_act.data.partitions.by_client import dirichlet_split
from fedjax_act.data.partitions.few_classes import check_few_classes, few_classes_split
from fedjax_act.data.partitions.natural import natural_split
from fedjax_act.data.partitions.shards import check_shards, shard_split
from fedjax_act.data.partitions.unskewed import iid_split, quantity_split
from fedjax_act.data.strata import TOKENS
from fedjax_act.errors import InputError, check_choice
from fedjax_act.federated.sampling import PoissonSampler, Sampler
from fedjax_act.keys import Purpose, derive


@dataclass(frozen=True)
class Partition:
    """A split, and what the rest of a run needs to know of it.

    Attributes:
        split: Gets a key, the labels (or the owners, if it is `natural`) and `clients`.
        description: For titles. Options go in braces.
        even: Whether the largest client's size is the same under every seed.
        natural: Whether the data names its own clients.
        by_label: Whether it skews the clients' labels.
        check: Gets a config and the data, and raises if no such split exists.
    """

    split: Entry
    description: str
    even: bool = False
    natural: bool = False
    by_label: bool = True
    check: Callable[[AllOptions, Dataset], None] = lambda config, dataset: None

    @property
    def options(self) -> dict[str, str]:
        return self.split.options


def _natural(key: jax.Array, owners: np.ndarray, clients: int) -> Clients:
    return natural_split(owners, clients=clients)


def _enough_classes(config: AllOptions, dataset: Dataset) -> None:
    labels = dataset.strata()
    check_few_classes(labels, config.clients, config.classes_per_client, config.min_client_size)


def _enough_for_shards(config: AllOptions, dataset: Dataset) -> None:
    samples = len(dataset.train["y"])
    check_shards(samples, config.clients, config.shards_per_client, config.min_client_size)


_OF_COHORTS = ("participation", "unseen_clients")  # These leave the split as it is.
_SIZED = {"min_size": "min_client_size"}
_SKEWED = {"alpha": "alpha", **_SIZED}
PARTITIONS = Registry(
    "partition",
    {
        "dirichlet": Partition(Entry(dirichlet_split, **_SKEWED), "alpha {alpha:g}", even=True),
        "class-dirichlet": Partition(
            Entry(class_dirichlet_split, **_SKEWED), "alpha {alpha:g} by class"
        ),
        "iid": Partition(Entry(iid_split, **_SIZED), "iid split", even=True, by_label=False),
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
        "quantity": Partition(
            Entry(quantity_split, **_SKEWED), "sizes skewed by alpha {alpha:g}", by_label=False
        ),
        "natural": Partition(
            Entry(_natural), "natural split", even=True, natural=True, by_label=False
        ),
    },
)


def _check_partition(flag: str, value: Any) -> str:
    """Takes a file that does not exist, since a run's config must open after that has moved."""
    if isinstance(value, os.PathLike) or str(value).lower().endswith(".json"):
        return checks.path(flag, value)
    try:
        return check_choice(flag, value, PARTITIONS)
    except InputError as error:
        raise InputError(f"{error} Your own goes in as FILE.json.") from None


def _share_of(clients: int, share: float) -> int:
    """Returns the nearest whole number, which is at least 1. Halves round up."""
    # Exact, because 0.29 * 50 is 14.499... in floating point.
    return max(1, math.floor(Fraction(str(share)) * clients + Fraction(1, 2)))


def is_federated(config: AllOptions) -> bool:
    return not config.method.centralized


@dataclass(frozen=True, kw_only=True)
class ClientOptions:
    HEADING = "Clients"

    clients: int = option(100, checks.whole(), "The number of clients in the federation.")
    participation: float = option(
        0.2,
        checks.fraction,
        "The share of clients in each round.",
        acts=lambda config: not (config.is_asynchronous and config.concurrency),
    )
    partition: str = option(
        "dirichlet",
        _check_partition,
        f"How the data is divided: {', '.join(PARTITIONS)}, or as a .json file says. Left out: "
        "natural, where the data names its clients.",
    )
    alpha: float = PARTITIONS.option(
        "alpha",
        0.1,
        checks.positive,
        "The Dirichlet concentration, where lower is more skewed",
        Role.HOST,
        acts=is_federated,
    )
    classes_per_client: int = PARTITIONS.option(
        "classes_per_client", 2, checks.whole(), "The number of classes that a client holds"
    )
    shards_per_client: int = PARTITIONS.option(
        "shards_per_client", 2, checks.whole(), "The number of shards that a client holds"
    )
    min_client_size: int = PARTITIONS.option(
        "min_client_size",
        1,
        checks.whole(),
        "The fewest samples that any client gets",
        acts=is_federated,
    )
    client_test: float = option(
        0.0,
        checks.below_one,
        "The share of its own samples that each client keeps to be tested on.",
    )
    unseen_clients: float = option(
        0.0, checks.below_one, "The share of clients that never train, and are only scored."
    )

    @property
    def has_split_file(self) -> bool:
        return self.partition not in PARTITIONS

    @property
    def has_natural_clients(self) -> bool:
        return not self.has_split_file and PARTITIONS[self.partition].natural

    @property
    def seen_clients(self) -> int:
        """The number of clients that can be drawn."""
        if not self.unseen_clients:
            return self.clients
        return self.clients - _share_of(self.clients, self.unseen_clients)

    @property
    def participants(self) -> int:
        """The number of clients that `participation` stands for."""
        return _share_of(self.seen_clients, self.participation)

    def describe_split(self) -> str:
        if self.has_split_file:
            return f"split by {Path(self.partition).name}"
        return PARTITIONS[self.partition].description.format_map(vars(self))


def settle_clients(config: AllOptions, dataset: Dataset, code: UserCode) -> AllOptions:
    """Takes the data's own number of clients, where it has them. Refuses an impossible split."""
    if config.reads_privately and "client" in dataset.train and not config.has_natural_clients:
        cause = "--algorithm=centralized" if config.method.centralized else "--partition"
        raise InputError(
            f"{config.dataset} names its clients, and {cause} would mix their samples, so epsilon "
            "would cover none of them. Leave that out."
        )
    if config.reads_privately and config.client_test:
        raise InputError(
            "--client-test draws by the clients' numbers, which depend on who else takes part, so "
            "epsilon would not hold. Leave it out: each client of a private run on your data "
            "keeps test samples anyway."
        )
    if config.has_split_file:
        return replace(config, clients=len(split_clients(config, dataset, code).sizes))
    if config.has_natural_clients:
        if "client" not in dataset.train:
            raise InputError(
                f"--partition={config.partition} needs a client_id for each image, and "
                f"{config.dataset} has none. Add that array to an .npz, name a table's "
                "--client-column, or choose another --partition."
            )
        return replace(config, clients=int(dataset.train["client"].max()) + 1)
    skews = PARTITIONS[config.partition].by_label and not config.method.centralized
    if skews and dataset.label_kind == TOKENS:
        raise InputError(
            f"--partition={config.partition} divides samples by their label, and a piece of text "
            "has one for each token. Use iid, quantity, or the data's own clients."
        )
    samples, least = len(dataset.train["y"]), config.min_client_size
    if config.clients * least > samples:
        each = f" of {least} samples each" if least > 1 else ""
        raise InputError(
            f"--clients is {config.clients}{each}, but {config.dataset} has only {samples} "
            f"training samples. Use --clients={samples // least} or fewer."
        )
    PARTITIONS[config.partition].check(config, dataset)
    return config


def check_unseen(config: AllOptions) -> None:
    if config.seen_clients < 1:
        raise InputError(
            f"--unseen-clients={config.unseen_clients:g} leaves none of the {config.clients:,} "
            "clients to train. Lower it."
        )
    if config.unseen_clients and config.reads_privately:
        raise InputError(
            "--unseen-clients draws by the clients' numbers, which depend on who else takes part, "
            "so epsilon would not hold. Leave it out."
        )


def seen_and_unseen(config: AllOptions) -> tuple[np.ndarray, np.ndarray]:
    """Returns the rising ids of the clients that can be drawn, and those of the others."""
    order = np.random.RandomState([config.seed, Purpose.UNSEEN]).permutation(config.clients)
    seen, unseen = np.split(order.astype(np.int32), [config.seen_clients])
    return np.sort(seen), np.sort(unseen)


def split_clients(config: AllOptions, dataset: Dataset, code: UserCode) -> Clients:
    """Divides the training data among the clients."""
    if isinstance(dataset, ClientTestedDataset) and not config.method.centralized:
        return natural_split(dataset.train["client"], clients=config.clients)  # It is divided.
    if config.has_split_file:
        return code.split_file(config.partition).clients(dataset)
    partition = PARTITIONS[config.partition]
    key = derive(jax.random.key(config.seed), Purpose.PARTITION)
    column = dataset.train["client"] if partition.natural else dataset.strata()
    clients = partition.split.build(vars(config), key, column, clients=config.clients)
    if partition.even:
        return clients
    # The largest client varies by seed. Rounded up, most seeds share a compilation.
    largest, batch = clients.capacity, config.batch_size
    capacity = min(len(column), 2 ** (largest - 1).bit_length())
    if clients.evenness.about_equal(largest, batch):  # Then padding must add no step.
        capacity = min(capacity, batch * math.ceil(largest / batch))
    return with_room(clients, capacity=capacity, held=len(column))


def hold_out_client_tests(config: AllOptions, dataset: Dataset, code: UserCode) -> Dataset:
    """Returns the data as the run uses it, once each client has kept its `--client-test` share."""
    if not config.client_test:
        return dataset
    if dataset.unencoded is not None:  # A table is encoded anew, from the rows that now train.
        unencoded = replace(dataset.unencoded, source_checksum=checksum(dataset))
        divided = hold_out_client_tests(config, unencoded, code)
        return encoded(divided, fit_encoding(divided))
    dataset = without_holdout(dataset)
    if config.has_natural_clients or (config.method.centralized and "client" in dataset.train):
        owners = dataset.train["client"]
    else:
        owners = np.full(len(dataset.train["y"]), NOBODY)
        for client, rows in enumerate(holdings_of(split_clients(config, dataset, code))):
            owners[rows] = client
        dataset = replace(dataset, client_names=())
    return with_client_tests(dataset, owners, config.client_test, config.validation, config.seed)


def client_tests_identity(config: AllOptions) -> tuple[Any, ...]:
    """Returns a key that is equal for configs whose clients keep the same test samples."""
    if not config.client_test:
        return ()
    deciding = (field.name for field in fields(ClientOptions) if field.name not in _OF_COHORTS)
    values = (getattr(config, name) for name in ("seed", "validation", *deciding))
    return config.method.centralized, *values


def resolve_sampler(config: AllOptions) -> Sampler:
    """Returns what draws each round's cohort. It draws places among the clients that are seen.

    Privacy's account holds for Poisson cohorts.
    """
    kind = PoissonSampler if config.is_private else Sampler
    return kind(config.seen_clients, config.cohort_size)
