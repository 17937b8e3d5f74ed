"""Refusing labels that are no classes, and labels or clients' names that are typing errors."""

import re
from collections import Counter
from collections.abc import Collection, Iterator
from statistics import median
from typing import Any, NamedTuple

from fedjax_act.data.sources.labels import Tally, as_number, natural_order, some
from fedjax_act.data.sources.reading import Reading
from fedjax_act.data.sources.spellings import slips, twins
from fedjax_act.errors import InputError

_FEWEST_TO_JUDGE = 20  # samples, below which a class for each may be meant
_HANDFUL, _SMALL_CLASS = 5, 10  # samples
_FEW, _MANY, _LONG_TAIL = 10, 20, 50  # different labels. In a long tail, rare ones are usual.
_MOST_TYPED = 1000  # clients. More than that have names that a program wrote.
_WITH_UNIT = r"[<>~$€£]?\s*[-+]?[$€£]?(?P<amount>[0-9][0-9.,]*)\s*(?P<unit>[^0-9]{0,8})"
_DEBRIS = r"[\x00-\x1f\ufffd]|</?\w+>|&\w+;"  # control characters and markup, from pasting
_NO_LABEL = ("na", "n/a", "#n/a", "nan", "null", "missing", "-", "--", "?")


class _Fault(NamedTuple):
    label: Any
    reason: str  # It goes on from "which".
    is_certain: bool = False  # whether even a lenient reading refuses it


def classes_hint(labels: Collection[Any], condition: str = "If they all are classes") -> str:
    """Returns the sentence that offers `--classes`, with its value if that is short and plain."""
    names = sorted(set(map(str, labels)), key=natural_order)
    is_plain = all(re.fullmatch(r"[\w.+-]*[\w+-]", name) for name in names)
    if is_plain and len(names) <= _MANY:
        return f"{condition}, add --classes={','.join(names)}."
    return f"{condition}, name or count them with --classes."


def check_labels(labels: Tally, reading: Reading, *, named: bool, from_folders: bool) -> None:
    """Refuses labels that are no classes. If the source has `named` them, it vouches for each."""
    present = list(labels.counts)
    hint = classes_hint(present)
    if not (named or from_folders):
        measured = _fractions(present) or _amounts(present) or _scattered_numbers(labels)
        if measured:
            reading.refuse_unless_lenient(
                f"{labels.where(measured[0])} has the label {measured[0]}. The {len(present):,} "
                f"different labels, such as {some(measured)}, look like measurements, and a "
                "classifier needs classes. To predict them, give --task=regression. Or group them "
                f"into classes. {hint}"
            )
    _check_one_kind(labels)
    samples = labels.counts.total()
    if len(present) < 2:
        raise InputError(f"every label is {present[0]}. A classifier needs two classes or more.")
    if samples >= _FEWEST_TO_JUDGE and len(present) > 0.75 * samples:
        raise InputError(
            f"its {samples:,} samples have {len(present):,} different labels, such as "
            f"{some(present[:3])}, so those look like ids. Give each sample its class, or if "
            f"they are measurements, give --task=regression. {hint}"
        )
    for label, reason, is_certain in _faults(labels, named):
        if is_certain or not reading.lenient:
            where = labels.where(label)
            raise InputError(f"{where} has the label {label!r}, which {reason}. {hint}")


def check_clients(clients: Tally, reading: Reading, *, typed: bool) -> None:
    """Refuses two names for one client. `typed` says that a person may have typed them."""
    _check_one_kind(clients)
    if not clients.is_text:
        return
    counts = clients.counts
    pairs = _spelt_otherwise(clients)
    if typed and len(counts) <= _MOST_TYPED:
        for one, other in twins(counts):
            # In a short id such as aB, the letters' case counts.
            if len(one) > 3 or one.casefold() != other.casefold():
                pairs.append((one, other))
        if not reading.private:  # There, no client's size may decide anything.
            # Iran and Iraq are one letter apart too, so only a client of a row or two is a suspect.
            fewest = min(2, median([*counts.values(), max(counts.values())]) / 10)
            pairs += [(name, rare) for name, rare in _rare_slips(counts) if counts[rare] <= fewest]
    if pairs:
        common, rare = sorted(pairs[0], key=counts.__getitem__, reverse=True)
        reading.refuse_unless_lenient(
            f"{clients.where(rare)} has the client {rare!r}, which is nearly {common!r}. Spell "
            "them alike or, if they are two clients, give each a number in its name, or add "
            "--lenient."
        )


def _check_one_kind(tally: Tally) -> None:
    if not tally.is_text and any(isinstance(value, str) for value in tally.counts):
        raise InputError("one split has numbers where the other has names. Use one kind in both.")


def _fractions(labels: list[Any]) -> list[Any]:
    """Returns the labels that are not whole, if at least half of all are numbers."""
    numbers = {label: number for label in labels if (number := as_number(label)) is not None}
    if 2 * len(numbers) < len(labels):
        return []
    return [label for label, number in numbers.items() if number != number.to_integral_value()]


def _amounts(labels: list[Any]) -> list[Any]:
    """Returns labels such as 1.5 kg or $3.20. A few of them, as in 1.5T and 3T, are names."""
    found = [match for label in labels if (match := re.fullmatch(_WITH_UNIT, str(label)))]
    units = Counter(match["unit"] for match in found)
    if max(units.values(), default=0) <= max(_FEW, len(labels) / 2):
        return []
    return [match.string for match in found if re.search(r"[.,][0-9]*[1-9]", match["amount"])]


def _scattered_numbers(labels: Tally) -> list[Any]:
    """Returns the labels if they are many numbers that are no numbering, and some are scarce."""
    counts = max(labels.by_split.values(), key=Counter.total)
    numbers = [number for label in counts if (number := as_number(label)) is not None]
    if len(numbers) < len(counts) or len(counts) <= _FEW:
        return []
    sizes = sorted(counts.values())
    is_numbering = -1 <= min(numbers) <= 1 and len(numbers) >= 0.75 * float(max(numbers))
    is_balanced = sizes[0] > 1 and 2 * sizes[0] >= sizes[-1]
    is_scarce = sizes[0] < _SMALL_CLASS if len(sizes) > _MANY else sizes.count(1) > len(sizes) / 3
    return list(counts) if is_scarce and not (is_numbering or is_balanced) else []


def _faults(labels: Tally, named: bool) -> Iterator[_Fault]:
    if not named:
        yield from _stray_words(labels.counts) if labels.is_text else _stray_numbers(labels.counts)
    trained, *others = labels.by_split.values()
    untrained = f"no training sample has: those have {some(trained, 10)}. Label the splits alike"
    if labels.is_text:
        for _, label in _spelt_otherwise(labels):
            yield _Fault(label, untrained, is_certain=True)
    for tested in others:
        unknown = [label for label in tested if label not in trained]
        are_most = 2 * sum(tested[label] for label in unknown) > tested.total()
        if unknown and (are_most or _are_shifted(tested, trained)):
            yield _Fault(unknown[0], untrained, is_certain=True)
        if not named:
            # A class that only a test has is a rare one, or else a training class by another name.
            suspects = [label for label in unknown if tested[label] >= _HANDFUL]
            if labels.is_text:
                suspects += [label for _, label in slips(sorted(trained.keys() - tested), unknown)]
            yield from (_Fault(label, untrained) for label in suspects)


def _are_shifted(tested: Collection[Any], trained: Collection[Any]) -> bool:
    if isinstance(min(tested), str):
        return False
    shift = min(tested) - min(trained)
    return {label - shift for label in tested} == set(trained)


def _stray_words(counts: Counter[str]) -> Iterator[_Fault]:
    """Yields each label that is a gap, a slip or debris."""
    for label in counts:
        if label.strip() in ("", "nan", "NaN", "<NA>"):
            yield _Fault(label, "is no class. Label those samples, or drop them", is_certain=True)
    for pair in (*twins(counts), *_rare_slips(counts)):
        common, rare = sorted(pair, key=counts.__getitem__, reverse=True)
        reason = f"is nearly {common!r} ({counts[rare]:,} against {counts[common]:,} samples)"
        yield _Fault(rare, f"{reason}. Spell them alike", is_certain=rare.strip() == common.strip())
    most = max(counts.values())
    words = [label for label in counts if as_number(label) is None]
    among_numbers = len(words) == 1 and len(counts) > 2
    for label in words:
        marks_none = label.casefold() in _NO_LABEL and "+" not in counts
        is_odd = (marks_none or re.search(_DEBRIS, label)) and _is_rare(counts[label], most)
        if is_odd or (among_numbers and counts[label] <= min(_HANDFUL, most / 10)):
            yield _Fault(label, "is rare and unlike the others. Mend or drop that sample")


def _stray_numbers(counts: Counter[int]) -> Iterator[_Fault]:
    """Yields a label such as -1 or 255 among 0, 1 and 2."""
    reason = "usually marks a sample without a class. Drop those samples"
    labels = sorted(counts)
    # -1 and 1, or a scale from -2 to 2, are classes.
    if labels[0] < 0 <= labels[1] < labels[-1] and labels[-1] != -labels[0]:
        yield _Fault(labels[0], reason, is_certain=True)
    *rest, last = labels
    is_numbering = len(rest) > 1 and rest[-1] - rest[0] == len(rest) - 1
    if is_numbering and last > 10 * max(rest[-1], 5):
        yield _Fault(last, reason)


def _spelt_otherwise(tally: Tally) -> list[tuple[str, str]]:
    """Returns each name of training's with one that another split has in its place, as Dog."""
    trained, *others = tally.by_split.values()
    pairs = []
    for tested in others:
        untested = {name.strip().casefold(): name for name in trained if name not in tested}
        for name in tested:
            if name not in trained and name.strip().casefold() in untested:
                pairs.append((untested[name.strip().casefold()], name))
    return pairs


def _rare_slips(counts: Counter[str]) -> list[tuple[str, str]]:
    """Returns each common name with a rare one that is nearly the same."""
    most = max(counts.values())
    usual = median(counts.values()) if len(counts) > _LONG_TAIL else most
    rare = [name for name, count in counts.items() if _is_rare(count, most) and 4 * count <= usual]
    pairs = slips(counts, rare)
    return [(name, slip) for name, slip in pairs if _is_rare(counts[slip], counts[name])]


def _is_rare(count: int, other: int) -> bool:
    return 20 * count <= other or (count <= _HANDFUL and 5 * count <= other)
