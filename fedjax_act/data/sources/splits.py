"""Which of a source's splits trains, which tests and which validates."""

import re
from collections.abc import Mapping

import numpy as np

from fedjax_act.data.sources.labels import check_spellings, class_set, some
from fedjax_act.data.sources.reading import Reading
from fedjax_act.data.sources.stated_classes import StatedClasses
from fedjax_act.errors import InputError

TRAIN, TEST, VALIDATION = "train", "test", "validation"
_WORDS = {
    TRAIN: r"train(ings?|val)?|trn",
    TEST: r"test(ing|s)?|tst|holdout|heldout",
    VALIDATION: r"val(id(ation)?)?|eval(uation)?|dev",
}
_SPARE = r"extra|unused|unlabel|unsupervised|ignore|exclude"
_ENDINGS = r"(sets?|dat[ae]n?|dataset|images?|imgs?|dir|split|files)?"


def role_of(name: str) -> str | None:
    """What a name such as "seg_train", "TestSet" or "val2017" says that a split is for."""
    words = [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)]
    for word in reversed(words):
        for role, pattern in _WORDS.items():
            if re.fullmatch(f"({pattern}){_ENDINGS}", word):
                return TRAIN if role == VALIDATION and "train" in words else role
    return None


def name_splits(names: list[str]) -> dict[str, str]:
    """The split for each role. Of several, a plain "train" goes before a "train_extra"."""
    found = {}
    for role, pattern in _WORDS.items():
        fitting = [name for name in names if role_of(name) == role]
        plain = [name for name in fitting if re.fullmatch(pattern, name.lower())]
        if len(fitting := plain or fitting) > 1:
            raise InputError(f"{some(fitting)} could each be the {role} split. Keep one.")
        found |= {role: fitting[0]} if fitting else {}
    return found


def choose_splits(
    labels: Mapping[str, np.ndarray | None], reading: Reading, *, by_clients: bool = False
) -> dict[str, str]:
    """The result is the splits to read, by role and with training first.

    An unlabelled split's labels are None. `by_clients` says that each client's own data names its
    splits, so that one client could be all of a split.
    """
    named = {TRAIN: next(iter(labels))} if len(labels) == 1 else name_splits(list(labels))
    if TRAIN not in named:
        raise InputError(f"none of its splits is for training: {some(labels, 10)}. Call one train.")
    if (training := labels[named[TRAIN]]) is None:
        raise InputError(f"its split {named[TRAIN]} has no labels.")
    chosen = {TRAIN: named.pop(TRAIN)}
    # Else one client could decide whether the others' samples are held out.
    fixed = reading.private and by_clients
    for role, name in named.items():
        if TEST in chosen and (fixed or not reading.validation):
            break
        if not _can_be_scored(name, labels[name], training, reading):
            reading.note(f"{name} is left out, since it has none of the training split's labels.")
        elif TEST in chosen:
            chosen[VALIDATION] = name
        else:
            chosen[TEST] = name
            if role != TEST:
                reading.note(f"there is no test split, so {name} stands in.")
    if fixed and TEST not in chosen:
        raise InputError(
            "its samples name their split, but none is for testing, and a private run may not hold "
            "samples out for that reason. Mark some as test, or name no split at all."
        )
    if unused := [name for name in labels if name not in chosen.values()]:
        for name in unused:
            _check_not_lost(name, labels[name], training, reading)
        reading.note(f"not used: {some(unused)}.")
    return chosen


def _check_not_lost(
    name: str, labels: np.ndarray | None, training: np.ndarray, reading: Reading
) -> None:
    """A split with training's labels and no known purpose is a slip, or more of the training."""
    is_spare = role_of(name) in (TEST, VALIDATION) or re.search(_SPARE, name.lower())
    if labels is None or is_spare:
        return
    if reading.private or class_set(labels) & class_set(training):
        reading.refuse(
            f"the split {name!r} has {len(labels):,} labelled samples that would not be used. Put "
            "them in train or test or, to leave them out, call that split extra."
        )


def _can_be_scored(
    name: str, labels: np.ndarray | None, training: np.ndarray, reading: Reading
) -> bool:
    """False for a split without real labels. One whose labels are of another kind is refused."""
    if labels is None and reading.private:
        raise InputError(
            f"{name} has no labels, and a private run may not leave a split out for that. Label "
            "it, or remove it."
        )
    if labels is None or reading.private:
        return labels is not None
    own, known = class_set(labels), class_set(training)
    if reading.classes:
        classes = StatedClasses(None, reading)
        return len(own) > 1 or own <= known or classes.place_of(min(own)) is not None
    check_spellings(known, own)
    if len(own) == 1 and not own & known:  # Such as test/images/, or -1 throughout.
        return False
    if (labels.dtype.kind == "U") != (training.dtype.kind == "U"):
        raise InputError("one split has numbers where the other has names. Use one kind in both.")
    values, counts = np.unique(labels, return_counts=True)
    foreign = np.array([not class_set(value) & known for value in values[:, None]])
    shift = labels.dtype.kind != "U" and int(labels.min() - training.min())
    shifted = len(own) > 1 and shift and np.array_equal(values - shift, np.unique(training))
    if shifted or counts[foreign].sum() > len(labels) / 2:
        raise InputError(
            f"{name} has the labels {some(sorted(own))}, and the training split "
            f"{some(sorted(known))}. A model is scored on the classes that it has learnt, so "
            "label both alike."
        )
    return True
