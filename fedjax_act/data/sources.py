"""From a data set's name or path to its arrays."""

import os
from collections.abc import Callable
from pathlib import Path

from fedjax_act.data import cifar
from fedjax_act.data.dataset import Dataset
from fedjax_act.data.digits import load_digits
from fedjax_act.data.npz import load_npz
from fedjax_act.errors import InputError, check_choice

NAMED_DATASETS = ("digits", *cifar.LAYOUTS)


def check_source(name: str, source: object) -> str:
    """A named data set in its usual spelling, or the path of an `.npz` as it was given."""
    if isinstance(source, str) and source.lower().endswith(".npz"):
        return source
    try:
        return check_choice(name, source, NAMED_DATASETS)
    except InputError as error:
        raise InputError(f"{error} Your own data goes in as the path of an .npz file.") from None


def load_dataset(
    source: str | os.PathLike[str],
    *,
    data_dir: str | os.PathLike[str] | None = None,
    notify: Callable[[str], None] = print,
) -> Dataset:
    """Load "digits", "cifar10", "cifar100" or the path of an `.npz`.

    CIFAR comes from its official binary files in `data_dir`. Without `data_dir` it is
    downloaded once, which `notify` is told.
    """
    source = check_source("source", os.fspath(source))
    if source == "digits":
        return load_digits()
    if source in cifar.LAYOUTS:
        folder = None if data_dir is None else Path(data_dir).expanduser()
        return cifar.load_cifar(cifar.LAYOUTS[source], folder, notify)
    return load_npz(Path(source).expanduser())
