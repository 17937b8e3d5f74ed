"""Refusing labels and clients' names that are likely typing errors, or marks for "none"."""

import re
from collections import Counter
from collections.abc import Callable, Collection
from statistics import median
from typing import Any, TypeAlias

from fedjax_act.data.sources.labels import insist, some
from fedjax_act.data.sources.numerals import as_number
from fedjax_act.data.sources.reading import Reading
from fedjax_act.data.sources.spellings import slips, twins
from fedjax_act.errors import InputError

Locate: TypeAlias = Callable[[Any], str]  # from a name to the first place where it stands

_FEWEST_TO_JUDGE = 20  # samples, below which a class for each may be meant
_HANDFUL = 5  # samples
_LONG_TAIL = 50  # names, among so many of which rare ones are usual
_MOST_TYPED = 1000  # clients. More than that have names that a program wrote.
_LONGEST_ID = 3  # characters
_DEBRIS = r"[\x00-\x1f\ufffd]|</?\w+>|&\w+;"  # control characters and markup, from pasting
_NO_LABEL = ("na", "n/a", "#n/a", "nan", "null", "missing", "-", "--", "?")


def check_labels(counts: dict[Any, int], named: bool, locate: Locate, reading: Reading) -> None:
    """`counts` are in the classes' order. If they are `named`, the source vouches for each."""
    present, samples = list(counts), sum(counts.values())
    if len(present) < 2:
        raise InputError(f"every label is {present[0]}. A classifier needs two classes or more.")
    if samples >= _FEWEST_TO_JUDGE and len(present) > 0.75 * samples:
        raise InputError(
            f"its {samples:,} samples have {len(present):,} different labels, such as "
            f"{some(present[:3])}, so those look like ids or measurements. Give each its class. "
            + insist(present)
        )
    if named:
        return
    if isinstance(present[0], str):
        _check_text(counts, locate, reading)
    else:
        _check_numbers(present, locate, reading)


def check_all_train(
    trained: Collection[str], tested: Counter[str], locate: Locate, reading: Reading
) -> None:
    """A class that only a test has is a rare one, or else a training class by another name."""
    unknown = [name for name in tested if name not in trained]
    renamed = [name for _, name in slips(unknown, (n for n in trained if n not in tested))]
    for name in renamed or [name for name in unknown if tested[name] >= _HANDFUL]:
        reading.refuse(
            f"{locate(name)} has the label {name!r}, which no training sample has: those have "
            f"{some(trained, 10)}. Label the splits alike. {insist([*trained, *unknown])}"
        )


def check_clients(counts: dict[str, int], locate: Locate, reading: Reading) -> None:
    if len(counts) > _MOST_TYPED:
        return
    pairs = [pair for pair in twins(counts) if not _are_short_ids(*pair)]
    if not reading.private:  # There, no client's size may decide anything.
        # Iran and Iraq are one letter apart too, so only a client of a row or two is a suspect.
        fewest = min(2, median([*counts.values(), max(counts.values())]) / 10)
        pairs += [pair for pair in _rare_slips(counts) if counts[pair[1]] <= fewest]
    for pair in pairs:
        common, rare = sorted(pair, key=counts.__getitem__, reverse=True)
        reading.refuse(
            f"{locate(rare)} has the client {rare!r}, which is nearly {common!r}. Spell them alike "
            "or, if they are two clients, give each a number in its name, or add --lenient."
        )


def _are_short_ids(first: str, second: str) -> bool:
    """In an id such as aB, the letters' case counts."""
    return len(first) <= _LONGEST_ID and first.casefold() == second.casefold()


def _check_text(counts: dict[str, int], locate: Locate, reading: Reading) -> None:
    for name in counts:
        if name.strip() in ("", "nan", "NaN", "<NA>"):
            raise InputError(f"the label {name!r} is no class. Label those samples, or drop them.")
    for pair in (*twins(counts), *_rare_slips(counts)):
        common, rare = sorted(pair, key=counts.__getitem__, reverse=True)
        if rare.strip() == common.strip():
            raise InputError(
                f"the labels {common!r} and {rare!r}, in {locate(rare)}, differ only in spaces. "
                "Spell them alike."
            )
        reading.refuse(
            f"{locate(rare)} has the label {rare!r}, which is nearly {common!r} ({counts[rare]:,} "
            f"against {counts[common]:,} samples). Spell them alike. {insist(counts)}"
        )
    most = max(counts.values())
    words = [name for name in counts if as_number(name) is None]
    among_numbers = len(words) == 1 and len(counts) > 2
    for name in words:
        is_mark = (name.casefold() in _NO_LABEL and "+" not in counts) or re.search(_DEBRIS, name)
        is_stray = among_numbers and counts[name] <= min(_HANDFUL, most / 10)
        if is_stray or (is_mark and _is_rare(counts[name], most)):
            reading.refuse(
                f"{locate(name)} has the label {name!r}, which is rare and unlike the others. Give "
                f"that sample its class, or drop it. {insist(counts)}"
            )


def _rare_slips(counts: dict[str, int]) -> list[tuple[str, str]]:
    """Each pair is a common name and a rare one that is nearly the same."""
    most = max(counts.values())
    usual = median(counts.values()) if len(counts) > _LONG_TAIL else most
    rare = [name for name, count in counts.items() if _is_rare(count, most) and 4 * count <= usual]
    return [pair for pair in slips(rare, counts) if _is_rare(counts[pair[1]], counts[pair[0]])]


def _is_rare(count: int, other: int) -> bool:
    return 20 * count <= other or (count <= _HANDFUL and 5 * count <= other)


def _check_numbers(present: list[int], locate: Locate, reading: Reading) -> None:
    *rest, last = present

    def message(mark: int) -> str:
        return (
            f"the label {mark} usually marks a sample without a class, and {locate(mark)} has it. "
            f"Drop those samples. {insist(present)}"
        )

    # -1 and 1, or a scale from -2 to 2, are classes.
    if present[0] < 0 <= present[1] < present[-1] != -present[0]:
        raise InputError(message(present[0]))
    if len(rest) > 1 and rest[-1] - rest[0] == len(rest) - 1 and last > 10 * max(rest[-1], 5):
        reading.refuse(message(last))
