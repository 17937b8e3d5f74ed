"""Encoded images of any mode and depth, through Pillow, to one array of bytes."""

import io
import warnings
from collections.abc import Callable, Generator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from fedjax_act.data.memory import allocate, check_fits
from fedjax_act.data.sources.labels import some
from fedjax_act.data.sources.pixels import BYTES, Span, resize, span_of, to_bytes
from fedjax_act.data.sources.reading import Reading
from fedjax_act.data.sources.scales import check_survives
from fedjax_act.errors import InputError

# Pillow recognises these, but has no decoder, or hands them to another program.
_NOT_DECODED = ("EPS", "WMF", "HDF5", "BUFR", "GRIB", "MPEG")
_GREY, _PALETTE = ("1", "L", "LA", "La", "I", "F"), ("P", "PA")


class Encoded(NamedTuple):
    name: str
    content: Path | bytes | memoryview


class _Header(NamedTuple):
    size: tuple[int, int]
    mode: str  # "I" for every integer mode beyond 8 bits
    has_frames: bool
    has_alpha: bool


@cache
def formats() -> tuple[str, ...]:
    Image.init()
    return tuple(name for name in Image.OPEN if name not in _NOT_DECODED)


def decoders(
    splits: Sequence[Sequence[Encoded]], reading: Reading
) -> list[Callable[[np.ndarray], np.ndarray]]:
    """For each split, a function from row numbers to images. All share one shape and scale."""
    decoder = _Decoder([file for files in splits for file in files], reading)
    starts = np.cumsum([0, *map(len, splits)])[:-1]
    return [partial(decoder.read, first) for first in starts]


class _Decoder:
    """Reads every header, and so settles the shape, before it decodes the images in bulk."""

    def __init__(self, files: Sequence[Encoded], reading: Reading) -> None:
        size, notify = reading.image_size, reading.note
        self._files, self._size = files, size
        headers = [_read_header(files[0])]
        self._check_memory(headers[0], 1 if headers[0].mode in (*_GREY, *_PALETTE) else 3)
        for file in files[1:]:
            headers.append(_read_header(file))
            # A photograph may be stored on its side, so only decoding tells more.
            if size is None and sorted(headers[-1].size) != sorted(headers[0].size):
                raise self._mixed(file, headers[-1].size, headers[0].size)
        pairs = list(zip(files, headers, strict=True))
        colour = any(header.mode not in (*_GREY, *_PALETTE) for header in headers) or any(
            _has_colour(file) for file, header in pairs if header.mode in _PALETTE
        )
        self._channels = 3 if colour else 1
        self._check_memory(headers[0], self._channels)
        self._spans = {}
        for mode, kind in (("I", "integer images beyond 8 bits"), ("F", "floating-point images")):
            if deep := [file for file, header in pairs if header.mode == mode]:
                self._spans[mode] = _span(deep, mode, alone=len(deep) == len(files))
                notify(f"in {kind}, {self._spans[mode].describe()}.")
        if animated := [file.name for file, header in pairs if header.has_frames]:
            notify(f"only the first frame is read of {some(animated)}.")
        if clear := [file.name for file, header in pairs if header.has_alpha]:
            notify(f"what is transparent is read as white in {some(clear)}.")
        self._sides = self._decode(files[0]).shape[:2]

    def read(self, first: int, rows: np.ndarray) -> np.ndarray:
        """`rows` count from the file numbered `first`."""
        images = allocate((len(rows), *self._sides, self._channels))
        for place, row in enumerate(rows):
            image = self._decode(file := self._files[first + row])
            if image.shape[:2] != self._sides:
                raise self._mixed(file, image.shape[1::-1], self._sides[::-1])
            images[place] = image
        return images

    def _decode(self, file: Encoded) -> np.ndarray:
        with _opened(file) as image:
            ImageOps.exif_transpose(image, in_place=True)
            if span := self._spans.get(_mode(image)):  # Pillow's own conversion would clip.
                pixels = to_bytes(np.asarray(image), span)
            else:
                pixels = np.asarray(_opaque(image).convert("RGB" if self._channels == 3 else "L"))
        return resize(np.atleast_3d(pixels), self._size)

    def _check_memory(self, first: _Header, channels: int) -> None:
        width, height = (self._size, self._size) if self._size else first.size
        what = f"{len(self._files):,} images of {width}x{height}, which --image-size can change,"
        check_fits(len(self._files) * width * height * channels, what)

    def _mixed(self, file: Encoded, size: Sequence[int], usual: Sequence[int]) -> InputError:
        return InputError(
            f"{file.name} is {size[0]}x{size[1]}, but {self._files[0].name} is "
            f"{usual[0]}x{usual[1]}. Images of mixed sizes need --image-size."
        )


@contextmanager
def _opened(file: Encoded) -> Generator[Image.Image]:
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


def _mode(image: Image.Image) -> str:
    return image.mode.partition(";")[0]


def _read_header(file: Encoded) -> _Header:
    with _opened(file) as image:
        # A phone's JPEG may carry a preview as a second frame.
        frames = image.format != "MPO" and getattr(image, "is_animated", False)
        return _Header(image.size, _mode(image), frames, image.has_transparency_data)


def _has_colour(file: Encoded) -> bool:
    with _opened(file) as image:
        return bool(np.ptp(np.asarray(image.convert("RGB")), axis=-1).any())


def _opaque(image: Image.Image) -> Image.Image:
    if not image.has_transparency_data:
        return image
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))


def _span(files: Sequence[Encoded], mode: str, alone: bool) -> Span:
    """One for all of `files`, so that their brightnesses stay comparable."""
    lowest, highest, sixteen_bits, sample = np.inf, -np.inf, True, []
    for file in files:
        with _opened(file) as image:
            values = np.asarray(image)
            sixteen_bits &= image.mode.startswith("I;16") or image.format in ("PNG", "PPM")
        if not np.isfinite(values).all():
            raise InputError(f"{file.name} has a pixel that is not finite. Mend or remove it.")
        lowest, highest = min(lowest, float(values.min())), max(highest, float(values.max()))
        sample.append(values.flat[:: values.size // 64 | 1].astype(float))
    span = span_of(lowest, highest, is_float=mode == "F")
    check_survives("its images", np.concatenate(sample)[:, None], span)
    # Among 8-bit images, a dark 16-bit one is dark, and not from a 12-bit camera.
    return Span(0, 257 * BYTES.white) if mode == "I" and sixteen_bits and not alone else span
