"""Applying what the user states to a `Dataset` that is already made."""

from dataclasses import replace
from typing import Any

import numpy as np

from fedjax_act.data.dataset import Dataset, split
from fedjax_act.data.sources.arrays import array_readers, image_readers
from fedjax_act.data.sources.labels import StatedClasses
from fedjax_act.data.sources.positive import TWO_CLASSES, merged_classes
from fedjax_act.data.sources.reading import Reading
from fedjax_act.errors import InputError


def restated(dataset: Dataset, reading: Reading) -> Dataset:
    """Returns the data set with the classes, shape, range and size that `reading` asks for."""
    if dataset.label_kind != reading.labels:
        raise InputError(
            f"its labels are {dataset.label_kind}, and the task needs {reading.labels}. Choose "
            "another --task, or other data."
        )
    if reading.classes and reading.classes != dataset.class_names:
        dataset = _with_classes(dataset, StatedClasses(None, reading))
    if reading.positive:
        merged = merged_classes(dataset.class_names, reading)
        two: dict[str, Any] = {
            role: own | {"y": merged[own["y"]]} for role, own in dataset.splits.items()
        }
        dataset = replace(dataset, **two, class_names=TWO_CLASSES)
    if dataset.tokenizer or not (reading.sample_shape or reading.input_range or reading.image_size):
        return dataset
    samples = {f"the {role} split": own["x"] for role, own in dataset.splits.items()}
    if reading.sample_shape or dataset.has_features:
        readers = array_readers(samples, reading, named_as="features")
    else:
        readers = image_readers(samples, reading)
    splits: dict[str, Any] = {
        role: own | split(read(np.arange(len(own["y"]))), own["y"])
        for (role, own), read in zip(dataset.splits.items(), readers.values(), strict=True)
    }
    return replace(dataset, **splits)


def _with_classes(dataset: Dataset, classes: StatedClasses) -> Dataset:
    # Stated classes may also stand for the labels' numbers, as 10 does for CIFAR-10's.
    by_name = any(classes.place_of(name) is not None for name in dataset.class_names)
    splits: dict[str, Any] = {}
    for role, own in dataset.splits.items():
        labels = np.array(dataset.class_names)[own["y"]] if by_name else own["y"]
        splits[role] = own | {"y": classes.numbered(labels, f"sample {{}} of {role}".format)}
    return replace(dataset, **splits, class_names=classes.names)
