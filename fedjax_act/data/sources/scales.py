"""What stands for black and white in a user's arrays, and whether the splits agree on it."""

import math

import numpy as np

from fedjax_act.data.sources.pixels import BYTES, SIGNED, UNIT, Span, span_of, to_bytes, usual_span
from fedjax_act.data.sources.reading import Reading
from fedjax_act.errors import InputError

_SAMPLES, _PIXELS = 512, 1024  # on which a split is judged; of each of those
_PLAINLY = math.log(1.5)  # a `_mismatch` that is more than chance, given enough samples
_MOST_RATIO = 16  # between the splits' deviations


def choose_spans(splits: dict[str, np.ndarray]) -> list[Span]:
    """One for all splits, unless they plainly differ in their unit, as 0 to 1 and 0 to 255 do."""
    types = [images.dtype for images in splits.values()]
    if set(types) == {np.dtype(np.uint8)}:
        return [BYTES] * len(splits)
    ranges = [extremes(name, images) for name, images in splits.items()]
    fractional = [dtype.kind in "bf" for dtype in types]
    lowest, highest = min(low for low, _ in ranges), max(high for _, high in ranges)
    as_bytes = np.uint8 in types and highest > 1
    shared = [span_of(lowest, highest, any(fractional) and not as_bytes)] * len(splits)
    own = [span_of(*ends, kind) for ends, kind in zip(ranges, fractional, strict=True)]
    samples = [sample_of(images) for images in splits.values()]

    def mismatch(spans: list[Span]) -> float:
        first, *others = (
            (sample - span.black) / (span.white - span.black)
            for sample, span in zip(samples, spans, strict=True)
        )
        return max((_mismatch(first, other) for other in others), default=0)

    if mismatch(shared) < mismatch(own) + _PLAINLY:
        return shared
    usual = all(usual_span(*ends, kind) for ends, kind in zip(ranges, fractional, strict=True))
    by_type = len(set(types)) > 1 and SIGNED not in own and (usual or not any(fractional))
    if set(own) == {UNIT, BYTES} or by_type:
        return own
    each = (f"{name} from {a:g} to {b:g}" for name, (a, b) in zip(splits, ranges, strict=True))
    raise InputError(
        f"the pixels run in {' and in '.join(each)}. Scale them alike or, if they are, state "
        "black and white with --input-range."
    )


def extremes(name: str, values: np.ndarray) -> tuple[float, float]:
    lowest, highest = float(values.min()), float(values.max())
    if not math.isfinite(highest - lowest):
        row = next((n for n, sample in enumerate(values) if not np.isfinite(sample).all()), 0)
        raise InputError(f"{name}[{row}] has a value that is not finite. Mend or drop that sample.")
    return lowest, highest


def sample_of(values: np.ndarray) -> np.ndarray:
    """Some of the pixels, as [pixels, channels], or some of the rows of [samples, features]."""
    rows = np.unique(np.linspace(0, len(values) - 1, _SAMPLES).astype(int))
    step = max(1, math.prod(values.shape[1:-1]) // _PIXELS) | 1  # Odd, to cross the columns.
    return np.concatenate(
        [values[row].reshape(-1, values.shape[-1])[::step] for row in rows], dtype=float
    )


def flattened_shares(sample: np.ndarray, span: Span) -> np.ndarray:
    """Of each column's values that differ from its median, the share that 8 bits make equal."""
    median = np.quantile(sample, 0.5, axis=0, method="lower", keepdims=True)
    differs = sample != median
    merged = differs & (to_bytes(sample, span) == to_bytes(median, span))
    return merged.sum(0) / np.maximum(differs.sum(0), 1)


def check_survives(name: str, sample: np.ndarray, span: Span) -> None:
    """Refuses images of which 8 bits would leave next to nothing."""
    for channel in np.flatnonzero(flattened_shares(sample, span) > 0.9):
        low, high = np.quantile(sample[:, channel], [0.01, 0.99])
        raise InputError(
            f"8 bits would destroy channel {channel} of {name}: most of it lies from {low:g} to "
            f"{high:g}, but all values span {span.black:g} to {span.white:g}. Scale the channels "
            "alike, and state black and white with --input-range, which clips what stands out."
        )


def check_one_scale(train: np.ndarray, other: np.ndarray, role: str, reading: Reading) -> None:
    """It refuses splits that were not prepared alike. In a private run, no statistic decides."""
    if reading.private:
        return
    ours, theirs = sample_of(train), sample_of(other)
    if train.ndim > 2:
        ours, theirs = ours.reshape(-1, 1), theirs.reshape(-1, 1)
    if not len(varying := np.flatnonzero((ours.std(0) > 0) & (theirs.std(0) > 0))):
        return
    # Of many features, the middle one speaks for all.
    column = sorted((_mismatch(ours[:, c], theirs[:, c]), c) for c in varying)[len(varying) // 2][1]
    ours, theirs = ours[:, column], theirs[:, column]
    # A difference must show with the outliers and without them.
    views = (ours, theirs), (_without_outliers(ours), _without_outliers(theirs))
    news = (
        f"the {role} split has mean {theirs.mean():.3g} and deviation {theirs.std():.3g}, where "
        f"training has {ours.mean():.3g} and {ours.std():.3g}. Scale them alike"
    )
    if min(_log_ratio(*view) for view in views) > math.log(_MOST_RATIO):
        raise InputError(f"{news}.")
    chance = 2 * _PLAINLY + 4 / math.sqrt(min(len(train), len(other)))
    if not reading.input_range and min(_mismatch(*view) for view in views) > chance:
        reading.refuse(f"{news} or, if they are, state the range of both with --input-range.")


def _without_outliers(values: np.ndarray) -> np.ndarray:
    ordered, cut = np.sort(values), min(1 + len(values) // 100, (len(values) - 1) // 2)
    return values.clip(ordered[cut], ordered[-1 - cut])


def _log_ratio(first: np.ndarray, second: np.ndarray) -> float:
    return abs(math.log((first.std() + 1e-30) / (second.std() + 1e-30)))


def _mismatch(first: np.ndarray, second: np.ndarray) -> float:
    """0 for equal means and deviations. A factor between the deviations adds its logarithm."""
    one, other = first.std() + 1e-9, second.std() + 1e-9
    return abs(math.log(one / other)) + abs(first.mean() - second.mean()) / max(one, other)
