"""What a user's arrays mean: images or features, which axis holds the channels, and the labels."""

import math
import re
from collections.abc import Callable
from functools import partial

import numpy as np

from fedjax_act.data.memory import allocate, check_fits
from fedjax_act.data.sources.pixels import BYTES, Span, convert
from fedjax_act.data.sources.ranges import (
    check_feature_ranges,
    note_clipped,
    span_by_type,
    stated_span,
)
from fedjax_act.data.sources.reading import Reading
from fedjax_act.data.sources.scales import check_survives, choose_spans, extremes, sample_of
from fedjax_act.data.sources.square_rows import are_images, fills_a_square
from fedjax_act.errors import InputError

Reader = Callable[[np.ndarray], np.ndarray]  # from rising row numbers to their samples

_LIKELY_CHANNELS = {1: 2, 3: 2, 2: 1, 4: 1}


def check_samples(name: str, values: np.ndarray) -> None:
    if values.dtype.kind not in "biuf":
        raise InputError(f"{name} is {values.dtype}. Save it as integers or floats.")
    if values.ndim < 2 or 0 in values.shape:
        raise InputError(
            f"{name} has shape {values.shape}. It must be [samples, features] or [images, "
            "height, width], with channels before or after those two, and not empty."
        )


def sample_readers(
    splits: dict[str, np.ndarray], reading: Reading, *, features: bool = False, images: bool = False
) -> list[Reader]:
    """`features` and `images` say that the source's names call rows of numbers so."""
    if reading.sample_shape:
        splits = {name: _shaped(name, x, reading.sample_shape) for name, x in splits.items()}
        features = True  # If they are still rows.
    are_rows = all(values.ndim == 2 for values in splits.values())
    if are_rows and (features or not are_images(splits, images, reading)):
        return _feature_readers(splits, reading)
    return _image_readers({name: _channels_last(name, x) for name, x in splits.items()}, reading)


def check_sample_shape(flag: str, value: object) -> str:
    text = "x".join(map(str, value)) if isinstance(value, tuple | list) else str(value)
    text = re.sub(r"\s*[xX,*]\s*", "x", text.strip())
    if not re.fullmatch(r"[1-9]\d{0,8}(x[1-9]\d{0,8}){0,2}", text):
        raise InputError(f"{flag} must be as in 25 for features, 28x28 or 32x32x3, not {value!r}.")
    return text


def _shaped(name: str, values: np.ndarray, text: str) -> np.ndarray:
    shape, size = tuple(map(int, text.split("x"))), math.prod(values.shape[1:])
    if math.prod(shape) != size:
        raise InputError(
            f"--sample-shape is {text}, but each sample of {name} has {size:,} values."
        )
    return values.reshape(len(values), *shape)


def _feature_readers(splits: dict[str, np.ndarray], reading: Reading) -> list[Reader]:
    _check_one_shape({name: rows.shape[1:] for name, rows in splits.items()})
    if reading.image_size:
        raise InputError("it holds rows of features, and no images. Leave --image-size out.")
    for name, rows in splits.items():
        check_feature_ranges(rows.shape[1], reading)
        if max(map(abs, extremes(name, rows))) > np.finfo(np.float32).max:
            raise InputError(f"{name} has values beyond float32. Scale them down.")
    return [partial(_as_floats, x) for x in splits.values()]


def _as_floats(values: np.ndarray, rows: np.ndarray) -> np.ndarray:
    floats, step = allocate((len(rows), values.shape[1]), np.float32), 1 + 2**22 // values.shape[1]
    for start in range(0, len(rows), step):
        floats[start : start + step] = values[rows[start : start + step]]
    return floats


def _image_readers(splits: dict[str, np.ndarray], reading: Reading) -> list[Reader]:
    size = reading.image_size
    _check_one_shape({name: x.shape[3 if size else 1 :] for name, x in splits.items()})
    if size:
        resized = sum(len(images) * size**2 * images.shape[-1] for images in splits.values())
        stored = sum(images.nbytes for images in splits.values())
        check_fits(resized + stored, f"at {size}x{size}, its images")
    spans = _spans(splits, reading)
    for (name, images), span in zip(splits.items(), spans, strict=True):
        if not reading.private and (images.dtype != np.uint8 or reading.input_range):
            check_survives(name, sample_of(images), span)
        note_clipped(name, images, span, reading)
        if span != BYTES:
            reading.note(f"in {name}, {span.describe()}.")
    return [partial(convert, x, span, size) for x, span in zip(splits.values(), spans, strict=True)]


def _spans(splits: dict[str, np.ndarray], reading: Reading) -> list[Span]:
    stated = stated_span(reading)
    if not (stated or reading.private):
        return choose_spans(splits)
    for name, images in splits.items():
        if images.dtype.kind == "f":
            extremes(name, images)  # It refuses what is not finite.
    return [stated or span_by_type(name, images.dtype) for name, images in splits.items()]


def _check_one_shape(shapes: dict[str, tuple[int, ...]]) -> None:
    if len(set(shapes.values())) > 1:
        each = " and ".join(f"{name}'s samples are {shape}" for name, shape in shapes.items())
        raise InputError(f"{each}. Give them one shape, or where only sides differ, --image-size.")


def _channels_last(name: str, images: np.ndarray) -> np.ndarray:
    """A view as [images, height, width, channels]."""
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
    first, middle, last = shape[1:]
    leading = _LIKELY_CHANNELS.get(first, 0), middle == last
    trailing = _LIKELY_CHANNELS.get(last, 0), first == middle
    if leading == trailing and shape[1:] != (1, 1, 1):
        raise InputError(
            f"{name} has shape {shape}, so its channels could be first or last, or it holds "
            "volumes, which are not read. Save images with 1 or 3 channels and longer sides."
        )
    return images.transpose(0, 2, 3, 1) if leading > trailing else images


def read_labels(name: str, labels: np.ndarray, count: int) -> np.ndarray:
    """The result is integers or text. It takes those, floats and one-hot rows."""
    if labels.ndim == 2 and len(labels) == count and labels.shape[1] > 1:
        hot = labels == 1 if labels.dtype.kind in "biuf" else np.zeros(labels.shape, bool)
        if len(bad := np.flatnonzero((hot.sum(1) != 1) | (labels.astype(bool) != hot).any(1))):
            raise InputError(
                f"{name} has shape {labels.shape}, but its row {bad[0]} is not one-hot. "
                "Give each sample one class."
            )
        return hot.argmax(1)
    if labels.dtype.kind == "f" and np.isfinite(labels).all() and (labels % 1).any():
        # They go on as text, since only `--classes` can tell them from measurements.
        labels = np.reshape([str(label).removesuffix(".0") for label in labels.flat], labels.shape)
    return read_column(name, labels, count)


def read_column(name: str, values: np.ndarray, count: int) -> np.ndarray:
    if values.shape not in ((count,), (count, 1), (1, count)):
        raise InputError(
            f"{name} has shape {values.shape}. It needs a value for each of the {count} samples."
        )
    values = values.reshape(count)
    if values.dtype.kind in "SU":
        return as_text(values)
    if values.dtype.kind not in "biuf":
        raise InputError(f"{name} is {values.dtype}. Save it as integers or text.")
    with np.errstate(invalid="ignore"):
        whole = values.astype(np.int64)
    if values.dtype.kind == "f" and len(bad := np.flatnonzero(whole != values)):
        raise InputError(f"{name}[{bad[0]}] is {values[bad[0]]}. Save it as integers or text.")
    return whole


def as_text(values: np.ndarray) -> np.ndarray:
    if values.dtype.kind == "S":
        return np.strings.decode(values, "utf-8", "backslashreplace")
    return values.astype(str)
