"""CIFAR-10 or made-up images of its shape, for commands that may run where there is no data."""

import argparse
from dataclasses import replace
from pathlib import Path

import joblib
import numpy as np
from workload import TEST_IMAGES, Batch, Federation, Workload

import fedjax_act as fa

TRAIN_IMAGES = 50_000  # as in CIFAR-10
_FEW_IMAGES = 2000


def made_up(count: int, seed: int) -> Batch:
    """Returns noise with a tint for each class, so that a model has something to learn."""
    tints = np.random.default_rng(0).integers(128, size=(10, 1, 1, 3), dtype=np.uint8)
    random = np.random.default_rng(seed)
    labels = random.integers(10, size=count)
    return random.integers(128, size=(count, 32, 32, 3), dtype=np.uint8) + tints[labels], labels


def write_federation(path: str, train: Batch, test: Batch, clients: int) -> None:
    """Writes a peer's file with equal shares of the images, and leaves the weights to the peer."""
    federation = Federation(
        train=train,
        test=test,
        holdings=np.array_split(np.arange(len(train[1])), clients),
        mean=(0.5,) * 3,
        deviation=(0.25,) * 3,
        weights=None,
    )
    joblib.dump(federation, path)


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--data-dir", help="holds cifar-10-batches-bin; default: made-up images")
    parser.add_argument(
        "--small", action="store_true", help="few made-up images, only to try this command"
    )


class Images:
    """The images that those flags ask for, in the files that each side reads."""

    def __init__(self, flags: argparse.Namespace, scratch: str) -> None:
        self._scratch = Path(scratch)
        self.dataset, self.data_dir = "cifar10", flags.data_dir
        if flags.small or not flags.data_dir:
            self.dataset, self.data_dir = f"{scratch}/made-up.npz", None
            count = _FEW_IMAGES if flags.small else TRAIN_IMAGES
            (x, y), (x_test, y_test) = made_up(count, 1), made_up(max(count // 5, TEST_IMAGES), 2)
            np.savez(self.dataset, x_train=x, y_train=y, x_test=x_test, y_test=y_test)

    @staticmethod
    def describe(flags: argparse.Namespace) -> str:
        if flags.small:
            return "a few made-up images"
        return "CIFAR-10" if flags.data_dir else "made-up images"

    def given_to(self, workload: Workload) -> Workload:
        return replace(workload, dataset=self.dataset, data_dir=self.data_dir)

    def federation(self, workload: Workload) -> str:
        """Returns the path of the file from which a peer takes these images."""
        path = self._scratch / f"{workload.clients}-clients.joblib"
        if not path.exists():
            dataset = fa.load_dataset(self.dataset, data_dir=self.data_dir)
            train = dataset.train["x"], dataset.train["y"]
            test = dataset.test["x"][:TEST_IMAGES], dataset.test["y"][:TEST_IMAGES]
            write_federation(str(path), train, test, workload.clients)
        return str(path)
