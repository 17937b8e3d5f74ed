"""One encoded image: opening it with Pillow, and what its header and pixels say."""

import io
import warnings
from collections.abc import Generator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, UnidentifiedImageError

from fedjax_act.data.sources.pixels import BYTES
from fedjax_act.data.sources.reading import Reading
from fedjax_act.errors import InputError

# Pillow recognises these, but has no decoder, or hands them to another program.
_NOT_DECODED = ("EPS", "WMF", "HDF5", "BUFR", "GRIB", "MPEG")
_FAINT = 8  # levels of 255


class Encoded(NamedTuple):
    name: str
    content: Path | bytes | memoryview


class Header(NamedTuple):
    size: tuple[int, int]
    mode: str  # "I" for every integer mode beyond 8 bits
    has_frames: bool
    is_stack: bool  # whether its frames are pages of one size, as slices or channels are
    has_alpha: bool


@cache
def formats() -> tuple[str, ...]:
    Image.init()
    return tuple(name for name in Image.OPEN if name not in _NOT_DECODED)


@contextmanager
def opened(file: Encoded) -> Generator[Image.Image]:
    source = file.content if isinstance(file.content, Path) else io.BytesIO(file.content)
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(source, "r", formats()) as image:
            yield image
    except (InputError, MemoryError):
        raise
    except UnidentifiedImageError:
        cause = "it is damaged, or in a format that Pillow does not decode"
        raise InputError(f"cannot read {file.name}: {cause}. Replace or remove it.") from None
    except Exception as error:  # Each of Pillow's decoders has its own kinds.
        cause = getattr(error, "strerror", None) or str(error).rstrip(".")
        raise InputError(f"cannot read {file.name}: {cause}. Replace or remove it.") from None


def mode_of(image: Image.Image) -> str:
    return image.mode.partition(";")[0]


def read_header(file: Encoded) -> Header:
    with opened(file) as image:
        # A phone's JPEG may carry a preview as a second frame.
        frames = image.format != "MPO" and getattr(image, "is_animated", False)
        header = Header(image.size, mode_of(image), frames, False, image.has_transparency_data)
        if frames and image.format == "TIFF":
            with suppress(Exception):  # A damaged later page does not harm the first.
                image.seek(1)
                return header._replace(is_stack=image.size == header.size)
        return header


def has_colour(file: Encoded) -> bool:
    with opened(file) as image:
        return bool(np.ptp(np.asarray(image.convert("RGB")), axis=-1).any())


def on_white(file: Encoded, image: Image.Image, reading: Reading) -> Image.Image:
    if not image.has_transparency_data:
        return image
    stored = image.convert("RGBA")
    opaque = Image.alpha_composite(Image.new("RGBA", image.size, "white"), stored)
    shown, held = (np.ptp(np.asarray(each), axis=(0, 1)).max() for each in (opaque, stored))
    is_hidden = np.asarray(stored)[..., 3].min() < BYTES.white / 2
    if is_hidden and shown < _FAINT < held:
        reading.refuse(
            f"{file.name} is blank once what is transparent is white. Save it on a background "
            "against which it shows."
        )
    return opaque


def finite_values(file: Encoded, image: Image.Image) -> np.ndarray:
    if not np.isfinite(values := np.asarray(image)).all():
        raise InputError(f"{file.name} has a pixel that is not finite. Mend or remove it.")
    return values
