"""Applying what the user states to a data set that is already read."""

from dataclasses import replace
from typing import Any

import numpy as np

from fedjax_act.data.dataset import Dataset, split
from fedjax_act.data.memory import check_fits
from fedjax_act.data.sources.arrays import sample_readers
from fedjax_act.data.sources.pixels import BYTES, convert
from fedjax_act.data.sources.ranges import check_feature_ranges, note_clipped, stated_span
from fedjax_act.data.sources.reading import Reading
from fedjax_act.data.sources.stated_classes import StatedClasses
from fedjax_act.errors import InputError


def restated(dataset: Dataset, reading: Reading) -> Dataset:
    """The result has the classes, the range and the size that `reading` asks for."""
    if reading.classes and reading.classes != dataset.class_names:
        dataset = _with_classes(dataset, reading)
    if dataset.has_features:
        if reading.image_size:
            raise InputError("The data is rows of features, and no images. Leave --image-size out.")
        check_feature_ranges(dataset.train["x"].shape[1], reading)
        return dataset
    span, size = stated_span(reading) or BYTES, reading.image_size
    if span == BYTES and size is None:
        return dataset
    if size:
        planes = sum(len(part["x"]) * part["x"].shape[-1] for part in dataset.splits.values())
        check_fits(planes * size**2, f"At {size}x{size}, the images")
    splits: dict[str, Any] = {}
    for role, part in dataset.splits.items():
        note_clipped(f"the {role} split", part["x"], span, reading)
        splits[role] = part | {"x": convert(part["x"], span, size, np.arange(len(part["x"])))}
    return replace(dataset, **splits)


def reshaped(dataset: Dataset, reading: Reading) -> Dataset:
    """The result has the `sample_shape` of `reading`, and all else that it asks for."""
    samples = {f"the {role} split": part["x"] for role, part in dataset.splits.items()}
    readers = sample_readers(samples, reading)
    splits: dict[str, Any] = {
        role: split(read(np.arange(len(part["y"]))), part["y"], part.get("client"))
        for (role, part), read in zip(dataset.splits.items(), readers, strict=True)
    }
    return restated(replace(dataset, **splits), replace(reading, input_range=(), image_size=None))


def _with_classes(dataset: Dataset, reading: Reading) -> Dataset:
    classes, names = StatedClasses(None, reading), np.array(dataset.class_names)
    # Stated classes may also stand for the labels' numbers, as 10 does for CIFAR-10's.
    by_name = any(classes.place_of(name) is not None for name in dataset.class_names)
    splits: dict[str, Any] = {}
    for role, part in dataset.splits.items():
        labels = names[part["y"]] if by_name else part["y"]
        splits[role] = part | {"y": classes.number(labels, f"sample {{}} of {role}".format)}
    return replace(dataset, **splits, class_names=classes.names)
