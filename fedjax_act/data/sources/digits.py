"""The 8x8 handwritten digits that scikit-learn bundles (Alpaydin and Kaynak, UCI)."""

from importlib import metadata

import numpy as np

from fedjax_act.data.dataset import Dataset, split

_FILE = "sklearn/datasets/data/digits.csv.gz"
_WHITE = 16


def load_digits() -> Dataset:
    """Returns the 1,797 images, of which every fifth of each class is held out for testing."""
    # Importing scikit-learn would take longer than all the rest of a small run's start.
    table = np.loadtxt(str(metadata.distribution("scikit-learn").locate_file(_FILE)), delimiter=",")
    pixels, labels = table[:, :-1], table[:, -1].astype(int)
    images = np.round(pixels * 255 / _WHITE).astype(np.uint8).reshape(-1, 8, 8, 1)
    held_out = np.zeros(len(labels), bool)
    for digit in range(10):
        held_out[np.flatnonzero(labels == digit)[4::5]] = True
    return Dataset(
        train=split(images[~held_out], labels[~held_out]),
        test=split(images[held_out], labels[held_out]),
        class_names=tuple("0123456789"),
    )
