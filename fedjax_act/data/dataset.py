"""The one form in which every source delivers its samples."""

import hashlib
from dataclasses import dataclass, field

import numpy as np

from fedjax_act.data.encoding import Encoding
from fedjax_act.data.memory import ALIGNMENT, BLOCK, allocate, allocate_samples
from fedjax_act.data.strata import (
    CLASSES,
    NUMBERS,
    LabelKind,
    kind_of_labels,
    range_borders,
    strata_of,
)
from fedjax_act.data.tokenizer import PADDING, Tokenizer

OWN = "own"  # the origin of a data set whose form was read off a user's values
_MOST_SHOWN = 100  # classes


@dataclass(frozen=True, kw_only=True)
class Dataset:
    """Labelled samples with a training and a test split, as `load_dataset` returns them.

    Attributes:
        train: The training split, a dict of NumPy arrays. "x" is images, uint8 of shape
            [samples, height, width, channels]; features, float32 of shape [samples, features]; or
            text, int32 of shape [samples, tokens] with -1 for padding. "y" is their labels:
            classes, int32 of shape [samples] and counted from 0; a regression's targets, float32
            of shape [samples]; or the next tokens, shaped like "x". If the source names the
            split's clients, "client", int32 of shape [samples], gives each sample's place in
            `client_names`.
        test: The test split, in the same form.
        class_names: The name of each class, by label. It is empty if the labels are no classes.
        client_names: The name of each client. It is empty if the source names none.
        held_out: Whether `test` was cut from the source because that had no test split. It is
            False for "digits", whose cut is built in.
        validation: A split for choosing settings, in the same form, or None.
        in_train: For each row of the source's training split, whether it is in `train`. None if
            all are. A `--partition` file counts the source's rows.
        origin: How `load_dataset` came by it: its checksum if it is a public set, and "own" if it
            is your data. It is empty for one that you make yourself.
        holdout_seed: The seed that drew `test`, if that was held out.
        encoding: How a row of its table became features, or None if it has no such columns.
        unencoded: The same samples before that, for whatever divides them anew.
        source_checksum: Where a run's seed drew the test split, the checksum of all samples before
            that draw. It is empty otherwise.
        tokenizer: What turned its texts into tokens, or None if it has no text.
    """

    train: dict[str, np.ndarray]
    test: dict[str, np.ndarray]
    class_names: tuple[str, ...] = ()
    client_names: tuple[str, ...] = ()
    held_out: bool = False
    validation: dict[str, np.ndarray] | None = None
    in_train: np.ndarray | None = None
    origin: str = ""
    holdout_seed: int = 0
    encoding: Encoding | None = None
    unencoded: "Dataset | None" = field(default=None, repr=False)
    source_checksum: str = ""
    tokenizer: Tokenizer | None = None

    @property
    def test_is_drawn(self) -> bool:
        """Tells whether a run's seed drew the test split, so that another seed has another."""
        return bool(self.source_checksum)

    @property
    def splits(self) -> dict[str, dict[str, np.ndarray]]:
        """Returns the splits that it has, under "train", "test" and "validation"."""
        splits = {"train": self.train, "test": self.test}
        if self.validation is not None:
            splits["validation"] = self.validation
        return splits

    @property
    def has_features(self) -> bool:
        """Tells whether its samples are rows of features, and not images or text."""
        return self.train["x"].ndim == 2 and self.tokenizer is None

    @property
    def label_kind(self) -> LabelKind:
        """Says whether its labels are "classes", "numbers" or the next "tokens"."""
        return kind_of_labels(self.train["y"])

    def strata(self, role: str = "train") -> np.ndarray:
        """Returns what stands for each sample's class where a split is divided among clients.

        For numbers, that is their tenth of the training split's. Tokens all have the same.
        """
        return strata_of(self.splits[role]["y"], self.train["y"])

    def count_strata(self) -> int:
        if self.label_kind == NUMBERS:
            return len(range_borders(self.train["y"])) + 1
        return len(self.class_names) or 1

    def describe(self) -> str:
        """Returns what a run prints of its data: the splits, their ranges, and the labels."""
        shape = self.train["x"].shape[1:]
        if self.tokenizer:
            kind = f"rows of up to {shape[0]:,} tokens, of {self.tokenizer.size:,} kinds"
        elif self.has_features:
            kind = f"rows of {shape[0]:,} features"
        else:
            kind = f"images of {'x'.join(map(str, shape))}"
        splits = [
            f"{role} {len(part['y']):,}, {self._describe_values(part['x'])}"
            for role, part in self.splits.items()
        ]
        clients = f"; {len(self.client_names):,} clients" if self.client_names else ""
        return f"Data: {kind}; {'; '.join(splits)}{clients}.\n{self._describe_labels()}"

    def _describe_values(self, samples: np.ndarray) -> str:
        if self.tokenizer:
            return f"{np.count_nonzero(samples != PADDING):,} tokens"
        values = "values" if self.has_features else "pixels"
        return f"{values} {samples.min():g} to {samples.max():g}"

    def _describe_labels(self) -> str:
        if self.label_kind == NUMBERS:
            targets = self.train["y"].astype(float)
            return (
                f"The training targets go from {targets.min():g} to {targets.max():g}, with mean "
                f"{targets.mean():g} and deviation {targets.std():g}."
            )
        if self.label_kind != CLASSES:
            return "The label of each token is the next one."
        classes = len(self.class_names)
        counts = np.stack([np.bincount(p["y"], minlength=classes) for p in self.splits.values()], 1)
        named = [
            f"{name} {'/'.join(map(str, own))}"
            for name, own in zip(self.class_names[:_MOST_SHOWN], counts, strict=False)
        ]
        if classes > _MOST_SHOWN:
            rest = counts[_MOST_SHOWN:, 0]
            named.append(f"and {len(rest):,} more, with {rest.min()} to {rest.max()} to train on")
        return f"{classes:,} classes ({'/'.join(self.splits)}): {', '.join(named)}."

    def channel_statistics(self) -> tuple[tuple[float, ...], tuple[float, ...]]:
        """Computes each channel's mean and standard deviation over the training split.

        Returns:
            The means and the deviations for pixels in [0, 1], as `Standardized` takes them: two
            tuples of one float a channel. Features each count as a channel, and keep their unit.
            A constant channel gets deviation 1, so that dividing by it is safe.
        """
        if self.has_features:
            return _feature_statistics(self.train["x"])
        return _pixel_statistics(self.train["x"])


def _pixel_statistics(images: np.ndarray) -> tuple[tuple[float, ...], tuple[float, ...]]:
    rows = images.reshape(len(images), -1)
    # In float32, the squares of 256 pixels still add up exactly. A block also stays in the cache.
    step = min(256, max(1, 2**17 // rows.shape[1]))
    totals = np.zeros((2, rows.shape[1]))
    for start in range(0, len(rows), step):
        block = rows[start : start + step].astype(np.float32)
        totals[0] += block.sum(0)
        totals[1] += np.einsum("ij,ij->j", block, block)
    mean, square = totals.reshape(2, -1, images.shape[-1]).sum(1) / images[..., 0].size
    deviation = np.sqrt(np.maximum(square - mean**2, 0)) / 255
    return tuple((mean / 255).tolist()), tuple(np.where(deviation > 0, deviation, 1).tolist())


def _feature_statistics(rows: np.ndarray) -> tuple[tuple[float, ...], tuple[float, ...]]:
    mean = rows.mean(0, np.float64)
    blocks = np.array_split(rows, 1 + rows.size // 2**22)
    deviation = np.sqrt(sum(((block - mean) ** 2).sum(0) for block in blocks) / len(rows))
    varies = np.ptp(rows, axis=0) > 0
    return tuple(mean.tolist()), tuple(np.where(varies, deviation, 1).tolist())


def in_train(dataset: Dataset) -> np.ndarray:
    """Returns a mask of the rows of the source's training split that were not held out."""
    return np.ones(len(dataset.train["y"]), bool) if dataset.in_train is None else dataset.in_train


def take_samples(samples: np.ndarray, rows: np.ndarray) -> np.ndarray:
    taken = allocate((len(rows), *samples.shape[1:]), samples.dtype)
    return np.take(samples, rows, axis=0, out=taken, mode="clip")  # This mode needs no buffer.


def split(
    images: np.ndarray, labels: np.ndarray, owners: np.ndarray | None = None
) -> dict[str, np.ndarray]:
    """Returns a split in `Dataset`'s form, with its samples where JAX needs no copy of them."""
    if images.ctypes.data % ALIGNMENT or not images.flags.c_contiguous:
        aligned = allocate_samples(images.shape, images.dtype)
        aligned[...] = images
        images = aligned
    arrays = {"x": images, "y": _as_stored(labels)}
    if owners is not None:
        arrays["client"] = owners.astype(np.int32)
    return arrays


def _as_stored(labels: np.ndarray) -> np.ndarray:
    return labels.astype("<f4" if kind_of_labels(labels) == NUMBERS else "<i4", order="C")


def checksum_before_holdout(dataset: Dataset) -> str:
    """Returns a digest of the training and test samples, in the order that the source has them."""
    trains = in_train(dataset)
    places = np.where(trains, trains.cumsum(), (~trains).cumsum()) - 1  # each within its split
    digest = hashlib.sha256(repr(dataset.encoding).encode() if dataset.encoding else b"")
    for name, train in dataset.train.items():
        digest.update(repr((name, len(trains), train.shape[1:])).encode())
        step = max(1, BLOCK // train[0].nbytes)
        for start in range(0, len(trains), step):
            rows, kept = places[start : start + step], trains[start : start + step]
            block = np.empty((len(rows), *train.shape[1:]), train.dtype)
            block[kept], block[~kept] = train[rows[kept]], dataset.test[name][rows[~kept]]
            digest.update(block.data)
    return f"sha256:{digest.hexdigest()}"


def checksum(dataset: Dataset) -> str:
    """Returns a digest of the pixels, labels and clients, whichever file they came from.

    It is the same for all seeds, also where each draws a test split of its own.
    """
    if dataset.test_is_drawn:
        return dataset.source_checksum
    digest = hashlib.sha256()
    for part in dataset.splits.values():
        digest.update(repr(part["x"].shape).encode())
        digest.update(np.ascontiguousarray(part["x"]).data)
        digest.update(_as_stored(part["y"]).data)
        if "client" in part:
            digest.update(part["client"].astype("<i4").data)
    return f"sha256:{digest.hexdigest()}"
