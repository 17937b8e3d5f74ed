"""What a user's arrays mean: images or features, which axis holds the channels, and the labels."""

import math
import re
from functools import partial
from typing import Literal

import numpy as np

from fedjax_act.data.memory import BLOCK, allocate_samples
from fedjax_act.data.sources import pixels
from fedjax_act.data.sources.reading import Reader, Reading
from fedjax_act.data.sources.scales import choose_ranges, extremes, sample_of
from fedjax_act.data.sources.square_rows import are_images, fills_a_square
from fedjax_act.data.strata import CLASSES, LabelKind
from fedjax_act.errors import InputError

_LIKELIHOOD_OF_CHANNELS = {1: 2, 3: 2, 2: 1, 4: 1}
_RANGE_OF_TYPE = {"uint8": pixels.BYTES, "bool": pixels.UNIT}


def check_sample_shape(flag: str, value: object) -> str:
    """Returns the shape in its usual spelling, such as "28x28"."""
    text = "x".join(map(str, value)) if isinstance(value, tuple | list) else str(value)
    text = re.sub(r"\s*[xX,*]\s*", "x", text.strip())
    if not re.fullmatch(r"[1-9]\d{0,8}(x[1-9]\d{0,8}){0,2}", text):
        raise InputError(f"{flag} must be as in 25 for features, 28x28 or 32x32x3, not {value!r}.")
    return text


def check_samples(name: str, values: np.ndarray) -> None:
    if values.dtype.kind not in "biuf":
        raise InputError(f"{name} is {values.dtype}. Save it as integers or floats.")
    if values.ndim < 2 or 0 in values.shape:
        raise InputError(
            f"{name} has shape {values.shape}. It must be [samples, features] or [images, "
            "height, width], with channels before or after those two, and not empty."
        )


def array_readers(
    splits: dict[str, np.ndarray],
    reading: Reading,
    named_as: Literal["features", "images"] | None = None,
) -> dict[str, Reader]:
    """Returns a reader for each array. `named_as` is what the source calls rows of numbers."""
    if reading.sample_shape:
        splits = {name: _shaped(name, x, reading.sample_shape) for name, x in splits.items()}
        named_as = "features"  # Rows that were meant as images are no longer rows.
    are_rows = all(values.ndim == 2 for values in splits.values())
    if are_rows and (
        named_as == "features" or not are_images(splits, named_as == "images", reading)
    ):
        return _feature_readers(splits, reading)
    return image_readers({name: _channels_last(name, x) for name, x in splits.items()}, reading)


def image_readers(splits: dict[str, np.ndarray], reading: Reading) -> dict[str, Reader]:
    """Returns a reader of bytes for each array of [images, height, width, channels]."""
    size = reading.image_size
    _check_one_shape({name: x.shape[3:] if size else x.shape[1:] for name, x in splits.items()})
    readers: dict[str, Reader] = {}
    for (name, images), pixel_range in zip(splits.items(), _ranges(splits, reading), strict=True):
        if not reading.private and (images.dtype != np.uint8 or reading.input_range):
            pixels.check_survives(name, sample_of(images), pixel_range)
        if reading.input_range:
            pixels.note_clipped(name, pixels.clipped_share(images, pixel_range), reading)
        if pixel_range != pixels.BYTES:
            reading.note(f"in {name}, {pixel_range.describe()}.")
        readers[name] = partial(pixels.read_pixels, images, pixel_range, size)
    return readers


def _ranges(splits: dict[str, np.ndarray], reading: Reading) -> list[pixels.PixelRange]:
    stated = pixels.stated_range(reading)
    if not (stated or reading.private):
        return choose_ranges(splits)
    ranges = []
    for name, images in splits.items():
        if images.dtype.kind == "f":
            extremes(name, images)  # It refuses what is not finite.
        pixel_range = stated or _RANGE_OF_TYPE.get(images.dtype.name)
        if pixel_range is None:
            raise pixels.unstated_range_error(name)
        ranges.append(pixel_range)
    return ranges


def _feature_readers(splits: dict[str, np.ndarray], reading: Reading) -> dict[str, Reader]:
    _check_one_shape({name: rows.shape[1:] for name, rows in splits.items()})
    if reading.image_size:
        raise InputError("it holds rows of features, and no images. Leave --image-size out.")
    pairs = len(reading.input_range) // 2
    for name, rows in splits.items():
        if pairs not in (0, 1, rows.shape[1]):
            raise InputError(
                f"--input-range has {pairs} pairs, but a row has {rows.shape[1]:,} features. Give "
                "one pair for all, or one for each."
            )
        if max(map(abs, extremes(name, rows))) > np.finfo(np.float32).max:
            raise InputError(f"{name} has values beyond float32. Scale them down.")
    return {name: partial(_read_features, rows) for name, rows in splits.items()}


def _read_features(values: np.ndarray, rows: np.ndarray) -> np.ndarray:
    if values.dtype == np.float32 and len(rows) == len(values):
        return values
    floats = allocate_samples((len(rows), values.shape[1]), np.float32)
    step = math.ceil(BLOCK / values.shape[1])
    for start in range(0, len(rows), step):
        floats[start : start + step] = values[rows[start : start + step]]
    return floats


def _shaped(name: str, values: np.ndarray, sample_shape: str) -> np.ndarray:
    shape = tuple(map(int, sample_shape.split("x")))
    if math.prod(shape) != values[0].size:
        raise InputError(
            f"--sample-shape is {sample_shape}, but each sample of {name} has {values[0].size:,} "
            "values."
        )
    return values.reshape(len(values), *shape)


def _check_one_shape(shapes: dict[str, tuple[int, ...]]) -> None:
    if len(set(shapes.values())) > 1:
        each = " and ".join(f"{name}'s samples are {shape}" for name, shape in shapes.items())
        raise InputError(f"{each}. Give them one shape, or where only sides differ, --image-size.")


def _channels_last(name: str, images: np.ndarray) -> np.ndarray:
    """Returns a view of the images as [images, height, width, channels]."""
    shape = images.shape
    if fills_a_square(images):
        images = images.reshape(shape[0], math.isqrt(shape[1]), -1)
    if images.ndim == 3:
        return images[..., None]
    if images.ndim != 4 or shape[1] == shape[2] == shape[3] > 4:
        raise InputError(
            f"{name} has shape {shape}, which is not that of flat images. Volumes and videos are "
            "not read: save one slice of each, or read each as a row with "
            f"--sample-shape={math.prod(shape[1:])}."
        )
    # The likelier number of channels decides, and then which reading gives square images.
    first, middle, last = shape[1:]
    if_first = (_LIKELIHOOD_OF_CHANNELS.get(first, 0), middle == last)
    if_last = (_LIKELIHOOD_OF_CHANNELS.get(last, 0), first == middle)
    if if_first == if_last and shape[1:] != (1, 1, 1):
        raise InputError(
            f"{name} has shape {shape}, so its channels could be first or last, or it holds "
            "volumes, which are not read. Save images with 1 or 3 channels and longer sides."
        )
    return images.transpose(0, 2, 3, 1) if if_first > if_last else images


def read_labels(name: str, labels: np.ndarray, count: int, kind: LabelKind) -> np.ndarray:
    """Returns `count` labels. Classes are integers or texts, from those, floats or one-hot rows."""
    if kind != CLASSES and labels.dtype.kind == "f":
        return _one_each(name, labels, count)
    if kind != CLASSES:
        return read_names(name, labels, count)
    if labels.ndim == 2 and len(labels) == count and labels.shape[1] > 1:
        is_hot = labels == 1
        is_one_hot = (is_hot.sum(1) == 1) & (is_hot | (labels == 0)).all(1)
        if not is_one_hot.all():
            raise InputError(
                f"{name} has shape {labels.shape}, but its row {is_one_hot.argmin()} is not "
                "one-hot. Give each sample one class."
            )
        return is_hot.argmax(1)
    if labels.dtype.kind == "f" and np.isfinite(labels).all() and (labels % 1).any():
        # They go on as text, since only `--classes` can tell them from measurements.
        labels = np.reshape([str(label).removesuffix(".0") for label in labels.flat], labels.shape)
    return read_names(name, labels, count)


def read_names(name: str, values: np.ndarray, count: int) -> np.ndarray:
    """Returns `count` integers or texts, from a flat array, a row or a column."""
    values = _one_each(name, values, count)
    if values.dtype.kind in "SU":
        return as_text(values)
    if values.dtype.kind not in "biuf":
        raise InputError(f"{name} is {values.dtype}. Save it as integers or text.")
    with np.errstate(invalid="ignore"):
        whole = values.astype(np.int64)
    if values.dtype.kind == "f" and (whole != values).any():
        row = np.argmax(whole != values)
        raise InputError(f"{name}[{row}] is {values[row]}. Save it as integers or text.")
    return whole


def _one_each(name: str, values: np.ndarray, count: int) -> np.ndarray:
    if values.shape not in ((count,), (count, 1), (1, count)):
        raise InputError(
            f"{name} has shape {values.shape}. It needs a value for each of the {count} samples."
        )
    return values.reshape(count)


def as_text(values: np.ndarray) -> np.ndarray:
    if values.dtype.kind == "S":
        return np.strings.decode(values, "utf-8", "backslashreplace")
    return values.astype(str)
