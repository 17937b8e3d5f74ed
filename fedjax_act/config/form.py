"""The shapes of a run's samples, labels and outputs, and batches that are made up to fit them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fedjax_act.data.dataset import Dataset
from fedjax_act.data.strata import CLASSES, NUMBERS, TOKENS, LabelKind
from fedjax_act.trees import PyTree


class Form(NamedTuple):
    """All that a network must know of the data and the task."""

    shape: tuple[int, ...]  # of one sample
    classes: int  # the different labels: 0 for numbers, and the vocabulary for next tokens
    outputs: int  # how many numbers it gives for a sample, or for a token
    labels: LabelKind = CLASSES
    vocabulary: int = 0  # the number of different tokens, if the samples are text

    @property
    def label_shape(self) -> tuple[int, ...]:
        return self.shape if self.labels == TOKENS else ()

    @property
    def sample_type(self) -> Any:
        if self.vocabulary:
            return jnp.int32
        return jnp.uint8 if len(self.shape) > 1 else jnp.float32

    def blank_batch(self, count: int) -> PyTree:
        """Returns the shapes of a batch."""
        labels = self.some_labels(count)
        samples = jax.ShapeDtypeStruct((count, *self.shape), self.sample_type)
        return {"x": samples, "y": jax.ShapeDtypeStruct(labels.shape, labels.dtype)}

    def some_labels(self, count: int) -> np.ndarray:
        """Returns labels that rise through the classes, or numbers on the standard scale."""
        if self.labels == NUMBERS:
            return np.where(np.arange(count) < count / 2, -1, 1).astype(np.float32)
        rising = np.linspace(0, self.classes - 1, count).astype(np.int32)
        return np.tile(rising, (*self.label_shape, 1)).T

    def described(self) -> dict[str, Any]:
        """Returns what a record's "input" needs beside the shape, for `recorded_form`."""
        described: dict[str, Any] = {"vocabulary": self.vocabulary} if self.vocabulary else {}
        return described if self.labels == CLASSES else described | {"labels": self.labels}


def name_samples(shape: Sequence[int]) -> str:
    """Returns what messages call the samples that have this shape."""
    return "images" if len(shape) > 1 else "samples"


def form_of(dataset: Dataset) -> Form:
    """Returns the form of a network with an output for each class."""
    vocabulary = dataset.tokenizer.size if dataset.tokenizer else 0
    classes = vocabulary if dataset.label_kind == TOKENS else len(dataset.class_names)
    return Form(dataset.train["x"].shape[1:], classes, classes, dataset.label_kind, vocabulary)


def recorded_form(about: dict[str, Any], outputs: int | None) -> Form:
    """Returns the form that a run has recorded in its "input" and its "class_names"."""
    sample = about["input"]
    labels, vocabulary = sample.get("labels", CLASSES), sample.get("vocabulary", 0)
    classes = vocabulary if labels == TOKENS else len(about["class_names"])
    return Form(tuple(sample["shape"]), classes, outputs or classes, labels, vocabulary)
