"""Which of a source's splits trains, which tests and which validates."""

import re
from collections.abc import Mapping

import numpy as np

from fedjax_act.data.sources.labels import check_spellings, class_set, some
from fedjax_act.data.sources.reading import Reading
from fedjax_act.errors import InputError

TRAIN, TEST, VALIDATION = "train", "test", "validation"
_WORDS = {
    TRAIN: r"train(ings?|val)?|trn",
    TEST: r"test(ing|s)?|tst|holdout|heldout",
    VALIDATION: r"val(id(ation)?)?|eval(uation)?|dev",
}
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


def choose_splits(labels: Mapping[str, np.ndarray | None], reading: Reading) -> dict[str, str]:
    """The splits to read, by role and with training first. An unlabelled one's labels are None."""
    named = {TRAIN: next(iter(labels))} if len(labels) == 1 else name_splits(list(labels))
    if TRAIN not in named:
        raise InputError(f"none of its splits is for training: {some(labels, 10)}. Call one train.")
    if (training := labels[named[TRAIN]]) is None:
        raise InputError(f"its split {named[TRAIN]} has no labels.")
    chosen = {TRAIN: named.pop(TRAIN)}
    for role, name in named.items():
        if TEST in chosen and not reading.validation:
            break
        if not _can_be_scored(name, labels[name], training):
            reading.note(f"{name} is left out, since it has none of the training split's labels.")
        elif TEST in chosen:
            chosen[VALIDATION] = name
        else:
            chosen[TEST] = name
            if role != TEST:
                reading.note(f"there is no test split, so {name} stands in.")
    if unused := [name for name in labels if name not in chosen.values()]:
        reading.note(f"not used: {some(unused)}.")
    return chosen


def _can_be_scored(name: str, labels: np.ndarray | None, training: np.ndarray) -> bool:
    """False for a split without real labels. One whose labels are of another kind is refused."""
    if labels is None:
        return False
    own, known = class_set(labels), class_set(training)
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
