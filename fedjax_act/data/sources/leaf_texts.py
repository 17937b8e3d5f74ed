"""The texts of one user of LEAF's Shakespeare, Sent140 or Reddit."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

_WINDOW = 80  # characters, in Shakespeare
_OVERLAP = 40  # characters, by which a shuffled window finds the next one
_MARKS = ("<BOS>", "<EOS>", "<PAD>")


def holds_texts(x: Sequence[Any]) -> bool:
    first = x[0]
    while isinstance(first, list) and first:
        first = first[-1]
    return isinstance(first, str) and not first.lower().endswith((".jpg", ".jpeg", ".png"))


def text_of(sample: Any) -> str:
    """Returns a sample's text. Sent140 has it as its last field, and Reddit as lists of words."""
    if isinstance(sample, str):
        return sample
    if all(isinstance(piece, list) for piece in sample):
        return " ".join(word for piece in sample for word in piece if word not in _MARKS)
    return str(sample[-1])


def are_windows(x: Sequence[Any], y: Sequence[Any]) -> bool:
    """Tells whether each sample is a window on a longer text, with the character that follows."""
    return all(
        isinstance(window, str) and len(window) == _WINDOW and isinstance(after, str)
        and len(after) == 1
        for window, after in zip(x, y, strict=True)
    )  # fmt: skip


def are_in_order(x: Sequence[str], y: Sequence[str]) -> bool:
    return all(
        one[1:] + after == other for (one, other), after in zip(pairwise(x), y, strict=False)
    )


def joined_windows(x: Sequence[str], y: Sequence[str]) -> list[str]:
    """Returns the text that the windows were cut from, in which each character counts once."""
    if are_in_order(x, y):
        return [x[0] + "".join(y)]
    # LEAF shuffles some users' windows, and deals them out to the splits. So some are missing.
    by_start = {window[:_OVERLAP]: window + after for window, after in zip(x, y, strict=True)}
    following = {}
    for window in by_start.values():
        for shift in range(1, len(window) - _OVERLAP + 1):
            other = by_start.get(window[shift : shift + _OVERLAP], "")
            if other.startswith(window[shift:]):
                following[window] = other, shift
                break
    followers = {other for other, _ in following.values()}
    unused, texts = set(by_start.values()), []
    for window in sorted(by_start.values(), key=followers.__contains__):
        pieces = [window] if window in unused else []
        while window in unused:
            unused.remove(window)
            if window in following:
                window, shift = following[window]
                pieces.append(window[-shift:])
        if pieces:
            texts.append("".join(pieces))
    return texts
