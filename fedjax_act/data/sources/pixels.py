"""Turning values of any type into bytes, and resizing images."""

from typing import NamedTuple

import numpy as np

from fedjax_act.data.memory import allocate

_ROUNDING, _OVERSHOOT = 1e-3, 0.05  # Resizing and filters leave values just outside their range.
_DEPTHS = (8, 10, 12, 14, 16)
_BLOCK = 2**22  # values converted at a time


class Span(NamedTuple):
    """The values that stand for black and white."""

    black: float
    white: float

    def describe(self) -> str:
        return f"{self.black:g} is read as black and {self.white:g} as white"


BYTES, UNIT, SIGNED = Span(0, 255), Span(0, 1), Span(-1, 1)


def usual_span(lowest: float, highest: float, is_float: bool) -> Span | None:
    """The first usual range that holds the values, or all but an overshoot, which is clipped."""
    usual = [UNIT, SIGNED] if is_float else []
    # Floats that reach only 3, say, are no bytes: rounding would leave them four levels.
    if not is_float or highest >= 64:
        usual += [Span(0, 2**bits - 1) for bits in _DEPTHS]
    width = highest - lowest
    slack = max(_ROUNDING, _OVERSHOOT * width) if is_float else _OVERSHOOT / 5 * width
    return next((s for s in usual if s.black - slack <= lowest <= highest <= s.white + slack), None)


def span_of(lowest: float, highest: float, is_float: bool) -> Span:
    """A usual range, or else the values' own."""
    own = Span(lowest, highest if highest > lowest else lowest + 1)
    return usual_span(lowest, highest, is_float) or own


def to_bytes(values: np.ndarray, span: Span) -> np.ndarray:
    if values.dtype == np.uint8 and span == BYTES:
        return values
    levels = (values.astype(np.float64) - span.black) * (255 / (span.white - span.black))
    return np.rint(levels).clip(0, 255).astype(np.uint8)


def resize(image: np.ndarray, size: int | None) -> np.ndarray:
    """uint8 [height, width, channels], stretched to a square with antialiasing."""
    if size is None or image.shape[:2] == (size, size):
        return image
    from PIL import Image  # Slow to import.

    # Pillow would take a second or fourth channel for transparency.
    planes = [image] if image.shape[-1] == 3 else np.moveaxis(image, -1, 0)
    square = (size, size), Image.Resampling.BICUBIC
    return np.dstack([np.asarray(Image.fromarray(plane).resize(*square)) for plane in planes])


def convert(images: np.ndarray, span: Span, size: int | None, rows: np.ndarray) -> np.ndarray:
    """The rows of [images, height, width, channels] as bytes, with no large copy on the way."""
    shape = images.shape[1:] if size is None else (size, size, images.shape[-1])
    if images.dtype == np.uint8 and span == BYTES and (len(rows), *shape) == images.shape:
        return images
    result, step = allocate((len(rows), *shape)), max(1, _BLOCK // images[0].size)
    for start in range(0, len(rows), step):
        for row, image in enumerate(to_bytes(images[rows[start : start + step]], span), start):
            result[row] = resize(image, size)
    return result
