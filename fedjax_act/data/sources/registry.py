"""From a data set's name or path to its arrays."""

import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from fedjax_act.data.dataset import OWN, Dataset, checksum
from fedjax_act.data.fitting import encoded, fit_encoding
from fedjax_act.data.holdout import with_validation
from fedjax_act.data.sources import cifar, idx
from fedjax_act.data.sources.arrays import check_sample_shape
from fedjax_act.data.sources.digits import load_digits
from fedjax_act.data.sources.in_memory import IN_MEMORY, PUBLIC_IN_MEMORY, Held, as_held, read_held
from fedjax_act.data.sources.layouts import check_layout
from fedjax_act.data.sources.npz import load_npz
from fedjax_act.data.sources.reading import (
    FOLDER_OPTIONS,
    TABLE_OPTIONS,
    TABLE_SUFFIXES,
    TEXT_OPTIONS,
    USUAL_VOCABULARY,
    Notify,
    Reading,
)
from fedjax_act.data.sources.restated import restated
from fedjax_act.data.sources.stated import (
    check_categories,
    check_classes,
    check_column,
    check_input_range,
    check_positive,
)
from fedjax_act.data.strata import CLASSES, NUMBERS, TOKENS, LabelKind
from fedjax_act.errors import (
    InputError,
    check_choice,
    check_number,
    check_whole,
    naming_arguments,
    suggestion,
    without_flags,
)

_TFDS = "tfds:"
_IN_DATA_DIR = ("data_dir",)
SOURCE_OPTIONS = ("data_dir", *FOLDER_OPTIONS, *TEXT_OPTIONS)
LABELS_OF_TASKS: dict[str, LabelKind] = {
    "classification": CLASSES,
    "regression": NUMBERS,
    "next-token": TOKENS,
}


@dataclass(frozen=True)
class Source:
    """Describes a named data set, or a kind of the user's own.

    Attributes:
        options: Those of `SOURCE_OPTIONS` that it reads.
        is_public: Whether anyone can get it, so that its form and statistics are no secret.
        released_deviations: Those by which the activation paper's code divides its channels.
    """

    options: tuple[str, ...] = ()
    is_public: bool = False
    released_deviations: tuple[float, ...] | None = None

    @property
    def takes_data_dir(self) -> bool:
        return "data_dir" in self.options


NAMED_DATASETS = {
    "digits": Source(is_public=True),
    "cifar10": Source(_IN_DATA_DIR, is_public=True, released_deviations=(0.2023, 0.1994, 0.2010)),
    "cifar100": Source(_IN_DATA_DIR, is_public=True),
    "mnist": Source(_IN_DATA_DIR, is_public=True),
    "fashion_mnist": Source(_IN_DATA_DIR, is_public=True),
}


def source_of(name: str) -> Source:
    if name in NAMED_DATASETS:
        return NAMED_DATASETS[name]
    if name.startswith(_TFDS):
        return Source(_IN_DATA_DIR, is_public=True)
    if name.startswith(PUBLIC_IN_MEMORY):
        return Source(is_public=True)
    if _is_folder(name):
        return Source((*FOLDER_OPTIONS, *TEXT_OPTIONS))
    if name.startswith(IN_MEMORY) or name.lower().endswith(".npz"):
        return Source(("sample_shape",))
    if name.lower().endswith(TABLE_SUFFIXES):
        return Source((*TABLE_OPTIONS, *TEXT_OPTIONS))
    return Source()


def is_cifar(name: str) -> bool:
    return bool(re.fullmatch(rf"cifar100?|{_TFDS}cifar100?(:[^:/]*)?", name))


def check_source(name: str, source: object) -> str:
    """Returns a named data set in its usual spelling, or a path as it was given.

    A path need not exist: a run's config must still open after its data has moved.
    """
    if isinstance(source, os.PathLike):  # A path called digits stays a path.
        path = os.fsdecode(source)
        return f"./{path}" if path in NAMED_DATASETS else path
    with suppress(InputError):
        return check_choice(name, source, NAMED_DATASETS)
    if not isinstance(source, str) or not source.strip() or "\0" in source:
        raise InputError(f"{name} must be a data set's name or a path, not {source!r}.")
    return _TFDS + source[len(_TFDS) :] if source.lower().startswith(_TFDS) else source


@naming_arguments()
def load_dataset(
    source: str | os.PathLike[str] | Mapping[str, Any] | tuple[Any, Any],
    *,
    task: str = "classification",
    data_dir: str | os.PathLike[str] | None = None,
    image_size: int | None = None,
    notify: Notify = print,
    layout: str | None = None,
    validation: float = 0.0,
    holdout_seed: int = 0,
    sample_shape: str | int | tuple[int, ...] | None = None,
    header: bool | None = None,
    input_columns: str | Sequence[str | int] = (),
    categories: str | Sequence[str | int] | Mapping[str, Sequence[str | float]] = (),
    label_column: str | int | None = None,
    client_column: str | int | None = None,
    split_column: str | int | None = None,
    text_column: str | int | None = None,
    tokenizer: str | os.PathLike[str] | None = None,
    max_tokens: int | None = None,
    vocabulary: int = USUAL_VOCABULARY,
    classes: str | int | Sequence[str | float] = (),
    positive: str | float | Sequence[str | float] = (),
    input_range: str | Sequence[float] | Sequence[Sequence[float]] = (),
    lenient: bool = False,
) -> Dataset:
    """Loads samples and their labels.

    Args:
        source: "digits", "cifar10", "cifar100", "mnist" or "fashion_mnist"; "tfds:NAME"; the
            path of an `.npz`, `.csv`, `.data` or `.parquet`, or of a folder of images, tables or
            LEAF's files; or arrays in memory, as `run` takes them.
        task: What the labels are for: "classification", "regression" or "next-token".
        data_dir: The folder with a named set's official files. Without it, they are downloaded
            once.
        image_size: Resizes the images to a square with this side.
        notify: Is told of a download, and of each choice made in reading your own data.
        layout: What each level of image folders is, such as "split/client/class".
        validation: Above 0, the result has a validation split: the source's own, or else this
            share of each class's training samples.
        holdout_seed: Draws the test split of data that has none. Give a run's seed to get that
            run's splits.
        sample_shape: What a file's rows of numbers are: 25 for features, or as in "28x28" or
            "32x32x3" for images. For image files, it says whether they are read grey or in colour.
        header: False for a table whose first row is data. Its columns then count from 1.
        input_columns: A table's column of images, or its columns of features.
        categories: Columns that hold categories although they are numbers, or a dict that gives
            columns their categories.
        label_column: A table's column of labels, if it has no usual name.
        client_column: Its column of clients, likewise.
        split_column: Its column that says which rows train and which test, likewise.
        text_column: Its column of text, likewise.
        tokenizer: "characters", "bytes", "bpe", the path of a `tokenizer.json`, or "hf:REPO". By
            default it is "characters" for next tokens, and else "bpe".
        max_tokens: The tokens in a sample. By default, a text is cut after 128, or for next
            tokens, into pieces of 80.
        vocabulary: The most tokens that "bpe" learns.
        classes: The classes in their order, or their number if the labels count from 0. Any other
            label is refused.
        positive: The labels that count as 1. All others count as 0.
        input_range: The values that stand for black and white, beyond which pixels are clipped.
            For features, it is one such pair or a pair for each, and changes no value.
        lenient: Takes doubtful data as it is, such as two clients whose names are nearly one.

    Raises:
        InputError: The data cannot be read, or it is ambiguous. The message names the cause.
    """
    check_number("validation", validation, "at least 0 and below 1", lambda share: 0 <= share < 1)

    def tell(news: str) -> None:
        notify(without_flags(news))

    in_memory = isinstance(source, Mapping | tuple)
    given = as_held(source) if in_memory else check_source("source", source)
    inputs = [input_columns] if isinstance(input_columns, str | int) else input_columns
    columns = {
        "label_column": label_column,
        "client_column": client_column,
        "split_column": split_column,
        "text_column": text_column,
    }
    dataset = read_dataset(
        given,
        tell,
        data_dir=data_dir,
        image_size=None if image_size is None else check_whole("image_size", image_size),
        layout=check_layout("layout", layout) if layout else None,
        validation=validation,
        holdout_seed=check_whole("holdout_seed", holdout_seed, 0),
        sample_shape=check_sample_shape("sample_shape", sample_shape) if sample_shape else None,
        header=header,
        labels=LABELS_OF_TASKS[check_choice("task", task, LABELS_OF_TASKS)],
        tokenizer=None if tokenizer is None else os.fspath(tokenizer),
        max_tokens=None if max_tokens is None else check_whole("max_tokens", max_tokens),
        vocabulary=check_whole("vocabulary", vocabulary),
        input_columns=tuple(check_column("input_columns", each) for each in inputs),
        categories=check_categories("categories", categories),
        **{name: check_column(name, own) for name, own in columns.items() if own is not None},
        positive=check_positive("positive", positive),
        classes=check_classes("classes", classes),
        input_range=check_input_range("input_range", input_range),
        lenient=lenient,
    )
    is_public = isinstance(given, str) and source_of(given).is_public
    return replace(dataset, origin=checksum(dataset) if is_public else OWN)


def read_dataset(
    source: str | Dataset | Held, notify: Notify, *, data_dir: Any = None, **options: Any
) -> Dataset:
    """Reads a name, a path or what `hold` has kept. `options` are checked fields of `Reading`."""
    folder = None if data_dir is None else Path(data_dir).expanduser()
    name = source if isinstance(source, str) else "dataset"
    reading = Reading(source=name, notify=notify, data_dir=folder, **options)
    if reading.private:  # No leniency may let a client's values decide the form.
        reading = replace(reading, lenient=False)
    if reading.labels != CLASSES and (reading.classes or reading.positive):
        raise InputError(
            f"The task predicts {reading.labels}, so there are no classes. Leave --classes and "
            "--positive out."
        )
    if isinstance(source, Dataset | Held):
        dataset = read_held(source, reading)
    elif source in NAMED_DATASETS:
        if reading.labels != CLASSES:
            raise InputError(
                f"{source} has classes, and the task predicts {reading.labels}. Give your own data "
                "as --dataset."
            )
        dataset = restated(_read_named(source, reading), replace(reading, sample_shape=None))
    else:
        try:
            dataset = _read_own(source, reading)
        except InputError as error:
            raise InputError(f"{source}: {error}") from None
    if not reading.validates("client" in dataset.train) and dataset.validation is not None:
        dataset = replace(dataset, validation=None)
    dataset = with_validation(dataset, reading.validation, private=reading.private)
    if dataset.encoding is None or isinstance(source, Dataset):
        return dataset
    # A private run's categories and fills are all stated.
    encoding = dataset.encoding if reading.private else fit_encoding(dataset)
    return encoded(dataset, encoding)


def _read_named(name: str, reading: Reading) -> Dataset:
    if name in cifar.LAYOUTS:
        return cifar.load_cifar(cifar.LAYOUTS[name], reading)
    if name in idx.RELEASES:
        return idx.load_idx(name, reading)
    return load_digits()


def _read_own(name: str, reading: Reading) -> Dataset:
    # The readers that need Pillow or Arrow are imported on demand, since those are slow to import.
    if name.startswith(_TFDS):
        from fedjax_act.data.sources.tfds import load_tfds

        return load_tfds(name.removeprefix(_TFDS), reading)
    if name.startswith(IN_MEMORY):
        raise InputError(
            "it was passed from Python. Pass it again, as in fa.run(resume=True, out=..., "
            "dataset=...), or save the same arrays in an .npz and give that as --dataset."
        )
    path = Path(os.path.expanduser(name))  # noqa: PTH111 (Path's raises for an unknown user)
    if _is_folder(name):
        from fedjax_act.data.sources.folders import load_folder

        return load_folder(path, reading)
    if name.lower().endswith(".npz"):
        return load_npz(path, reading)
    if name.lower().endswith(TABLE_SUFFIXES):
        from fedjax_act.data.sources.tabular.load import load_tables

        return load_tables(path, [path], reading)
    raise InputError(
        f"it is no folder, .npz, .csv, .data or .parquet file."
        f"{suggestion(name.lower(), NAMED_DATASETS)} "
        f"--dataset takes those, tfds:NAME, or one of {', '.join(NAMED_DATASETS)}."
    )


def _is_folder(name: str) -> bool:
    return os.path.isdir(os.path.expanduser(name))  # noqa: PTH111, PTH112 (Path's raises for a long name)
