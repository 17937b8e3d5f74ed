"""Encoded images of any mode and depth, through Pillow, to one array of bytes."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
from PIL import ImageOps

from fedjax_act.data.memory import allocate, check_fits
from fedjax_act.data.sources.image_file import (
    Encoded,
    Header,
    finite_values,
    has_colour,
    mode_of,
    on_white,
    opened,
    read_header,
)
from fedjax_act.data.sources.labels import some
from fedjax_act.data.sources.pixels import BYTES, Span, resize, span_of, to_bytes
from fedjax_act.data.sources.ranges import count_clipped, note_share, stated_span, unstated_range
from fedjax_act.data.sources.reading import Reading
from fedjax_act.data.sources.scales import check_survives
from fedjax_act.errors import InputError

_GREY, _PALETTE = ("1", "L", "LA", "La", "I", "F"), ("P", "PA")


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
        self._files, self._size, self._reading = files, size, reading
        self._stated, self._clipped, self._values = stated_span(reading), 0, 0
        headers = [read_header(files[0])]
        self._check_memory(headers[0], 1 if headers[0].mode in (*_GREY, *_PALETTE) else 3)
        for file in files[1:]:
            headers.append(read_header(file))
            # A photograph may be stored on its side, so only decoding tells more.
            if size is None and sorted(headers[-1].size) != sorted(headers[0].size):
                raise self._mixed(file, headers[-1].size, headers[0].size)
        pairs = list(zip(files, headers, strict=True))
        shape = _stated_shape(reading)
        self._channels = shape[2] if shape else _channels(pairs, reading)
        self._check_memory(headers[0], self._channels)
        self._spans = {}
        for mode, kind in (("I", "integer images beyond 8 bits"), ("F", "floating-point images")):
            if deep := [file for file, header in pairs if header.mode == mode]:
                if reading.private and not self._stated:
                    raise unstated_range(deep[0].name)
                alone = len(deep) == len(files)
                self._spans[mode] = self._stated or _span(deep, mode, alone)
                notify(f"in {kind}, {self._spans[mode].describe()}.")
        _check_frames(pairs, reading)
        if clear := [file.name for file, header in pairs if header.has_alpha]:
            notify(f"what is transparent is read as white in {some(clear)}.")
        self._sides = self._decode(files[0]).shape[:2]
        if shape and shape[:2] != self._sides:
            raise InputError(
                f"--sample-shape is {reading.sample_shape}, but {files[0].name} has "
                f"{self._sides[0]} rows of {self._sides[1]} pixels. Make it that, or resize the "
                "images with --image-size."
            )

    def read(self, first: int, rows: np.ndarray) -> np.ndarray:
        """`rows` count from the file numbered `first`."""
        images = allocate((len(rows), *self._sides, self._channels))
        self._clipped = self._values = 0
        for place, row in enumerate(rows):
            image = self._decode(file := self._files[first + row])
            if image.shape[:2] != self._sides:
                raise self._mixed(file, image.shape[1::-1], self._sides[::-1])
            images[place] = image
        if self._clipped:
            note_share(f"{len(rows):,} images", self._clipped / self._values, self._reading)
        return images

    def _decode(self, file: Encoded) -> np.ndarray:
        with opened(file) as image:
            ImageOps.exif_transpose(image, in_place=True)
            if span := self._spans.get(mode_of(image)):  # Pillow's own conversion would clip.
                values = finite_values(file, image)
            else:
                opaque = on_white(file, image, self._reading)
                values = np.asarray(opaque.convert("RGB" if self._channels == 3 else "L"))
                # A range such as 0 to 1 or 0 to 4095 is meant for the deeper images.
                fits = self._stated and 1 < self._stated.white <= BYTES.white
                span = self._stated if self._stated and fits else BYTES
        if self._stated:
            self._clipped += count_clipped(values, span)
            self._values += values.size
        return resize(np.atleast_3d(to_bytes(values, span)), self._size)

    def _check_memory(self, first: Header, channels: int) -> None:
        width, height = (self._size, self._size) if self._size else first.size
        what = f"{len(self._files):,} images of {width}x{height}, which --image-size can change,"
        check_fits(len(self._files) * width * height * channels, what)

    def _mixed(self, file: Encoded, size: Sequence[int], usual: Sequence[int]) -> InputError:
        return InputError(
            f"{file.name} is {size[0]}x{size[1]}, but {self._files[0].name} is "
            f"{usual[0]}x{usual[1]}. Images of mixed sizes need --image-size."
        )


def _stated_shape(reading: Reading) -> tuple[int, ...] | None:
    """This is the height, the width and the channels that `--sample-shape` gives image files."""
    if not reading.sample_shape or reading.lenient:
        return None
    shape = (*map(int, reading.sample_shape.split("x")), 1)[:3]
    if len(shape) < 3 or shape[2] not in (1, 3):
        raise InputError(
            f"--sample-shape is {reading.sample_shape}, but for image files it must be as in 28x28 "
            "for grey or 32x32x3 for colour."
        )
    return shape


def _channels(pairs: list[tuple[Encoded, Header]], reading: Reading) -> int:
    if reading.private:  # One client's colour image must not change the model's shape.
        return 3
    colour = any(header.mode not in (*_GREY, *_PALETTE) for _, header in pairs) or any(
        has_colour(file) for file, header in pairs if header.mode in _PALETTE
    )
    return 3 if colour else 1


def _check_frames(pairs: list[tuple[Encoded, Header]], reading: Reading) -> None:
    """A stray animation is a picture, but a stack, or a set of clips, is more than one frame."""
    animated = [(file.name, header) for file, header in pairs if header.has_frames]
    stacks = [name for name, header in animated if header.is_stack]
    clips = [name for name, header in animated if not name.lower().endswith((".tif", ".tiff"))]
    if lost := stacks or (clips if 2 * len(clips) > len(pairs) else []):
        reading.refuse(
            f"{some(lost)} has several frames, and volumes and videos are not read. Save the frame "
            "that you mean as an image of its own, or the channels as an array in an .npz."
        )
    if animated:
        reading.note(f"only the first frame is read of {some(name for name, _ in animated)}.")


def _span(files: Sequence[Encoded], mode: str, alone: bool) -> Span:
    """One for all of `files`, so that their brightnesses stay comparable."""
    lowest, highest, sixteen_bits, sample = np.inf, -np.inf, True, []
    for file in files:
        with opened(file) as image:
            values = finite_values(file, image)
            sixteen_bits &= image.mode.startswith("I;16") or image.format in ("PNG", "PPM")
        lowest, highest = min(lowest, float(values.min())), max(highest, float(values.max()))
        sample.append(values.flat[:: values.size // 64 | 1].astype(float))
    span = span_of(lowest, highest, is_float=mode == "F")
    check_survives("its images", np.concatenate(sample)[:, None], span)
    # Among 8-bit images, a dark 16-bit one is dark, and not from a 12-bit camera.
    return Span(0, 257 * BYTES.white) if mode == "I" and sixteen_bits and not alone else span
