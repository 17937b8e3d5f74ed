"""What `--input-range` means for pixels and for features, and when a private run needs it."""

import numpy as np

from fedjax_act.data.sources.pixels import BYTES, UNIT, Span
from fedjax_act.data.sources.reading import Reading
from fedjax_act.errors import InputError

_BLOCK = 2**22  # values compared at a time


def stated_span(reading: Reading) -> Span | None:
    if len(reading.input_range) > 2:
        raise InputError(
            f"--input-range has {len(reading.input_range) // 2} pairs, but images take one: the "
            "values for black and white."
        )
    return Span(*reading.input_range) if reading.input_range else None


def span_by_type(name: str, dtype: np.dtype) -> Span:
    if dtype not in (np.uint8, np.bool_):
        raise unstated_range(name)
    return BYTES if dtype == np.uint8 else UNIT


def unstated_range(name: str) -> InputError:
    return InputError(
        f"the type of {name} does not say what is black and white, and a private run may not take "
        "that from the pixels. State it, as with --input-range=0,1 or --input-range=0,255."
    )


def check_feature_ranges(features: int, reading: Reading) -> None:
    if (pairs := len(reading.input_range) // 2) not in (0, 1, features):
        raise InputError(
            f"--input-range has {pairs} pairs, but a row has {features:,} features. Give one pair "
            "for all, or one for each."
        )


def count_clipped(values: np.ndarray, span: Span) -> int:
    blocks = np.array_split(values, 1 + values.size // _BLOCK)
    return sum(int(((block < span.black) | (block > span.white)).sum()) for block in blocks)


def note_clipped(name: str, values: np.ndarray, span: Span, reading: Reading) -> None:
    if reading.input_range:
        note_share(name, count_clipped(values, span) / values.size, reading)


def note_share(name: str, share: float, reading: Reading) -> None:
    if share:
        reading.note(f"in {name}, {100 * share:.3g}% of the values are clipped to --input-range.")
