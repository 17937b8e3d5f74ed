"""Which of a source's splits trains, which tests and which validates."""

import re
from collections.abc import Hashable, Mapping

import numpy as np

from fedjax_act.data.sources.labels import StatedClasses, some, value_of
from fedjax_act.data.sources.reading import Reading
from fedjax_act.data.strata import CLASSES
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
    """Returns what a name such as "seg_train", "TestSet" or "val2017" says that a split is for."""
    words = [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)]
    for word in reversed(words):
        for role, pattern in _WORDS.items():
            if re.fullmatch(f"({pattern}){_ENDINGS}", word):
                return TRAIN if role == VALIDATION and "train" in words else role
    return None


def splits_by_role(names: list[str]) -> dict[str, str]:
    """Returns the split for each role. Of several, a plain "train" goes before "train_extra"."""
    found = {}
    for role, pattern in _WORDS.items():
        fitting = [name for name in names if role_of(name) == role]
        fitting = [name for name in fitting if re.fullmatch(pattern, name.lower())] or fitting
        if len(fitting) > 1:
            raise InputError(f"{some(fitting)} could each be the {role} split. Keep one.")
        if fitting:
            found[role] = fitting[0]
    return found


def choose_splits(
    labels: Mapping[str, np.ndarray | None],
    reading: Reading,
    *,
    has_clients: bool = False,
    by_clients: bool = False,
) -> dict[str, str]:
    """Returns the names of the splits to read, by role and with training first.

    Args:
        labels: Each split's labels, or None if it has none.
        reading: How to read the source.
        has_clients: Whether the source names its samples' clients.
        by_clients: Whether each client's own data names its splits, so that one client could be
            all of a split.
    """
    if reading.labels != CLASSES:  # Then it matters only whether a split has any.
        labels = {n: own if own is None else np.zeros(len(own), int) for n, own in labels.items()}
    named = {TRAIN: next(iter(labels))} if len(labels) == 1 else splits_by_role(list(labels))
    if TRAIN not in named:
        raise InputError(f"none of its splits is for training: {some(labels, 10)}. Call one train.")
    chosen = {TRAIN: named.pop(TRAIN)}
    trained = _values(labels[chosen[TRAIN]])
    if not trained:
        raise InputError(f"its split {chosen[TRAIN]} has no labels.")
    # In a private run, one client must not decide whether the others' samples are held out.
    needs_own_test = reading.private and by_clients
    for role, name in named.items():
        if TEST in chosen and (needs_own_test or not reading.validates(has_clients)):
            break
        if not _is_labelled(name, labels[name], trained, reading):
            reading.note(f"{name} is left out, since it has none of the training split's labels.")
        elif TEST in chosen:
            chosen[VALIDATION] = name
        else:
            chosen[TEST] = name
            if role != TEST:
                reading.note(f"there is no test split, so {name} stands in.")
    if needs_own_test and TEST not in chosen:
        raise InputError(
            "its samples name their split, but none is for testing, and a private run may not hold "
            "samples out for that reason. Mark some as test, or name no split at all."
        )
    unused = [name for name in labels if name not in chosen.values()]
    for name in unused:
        # A split with training's labels and no known purpose is a slip, or more of the training.
        own = labels[name]
        is_spare = role_of(name) in (TEST, VALIDATION) or re.search(_SPARE, name.lower())
        if own is not None and not is_spare and (reading.private or _values(own) & trained):
            reading.refuse_unless_lenient(
                f"the split {name!r} has {len(own):,} labelled samples that would not be used. Put "
                "them in train or test or, to leave them out, call that split extra."
            )
    if unused:
        reading.note(f"not used: {some(unused)}.")
    return chosen


def _values(labels: np.ndarray | None) -> set[Hashable]:
    """Returns the different labels, whatever their spelling."""
    if labels is None:
        return set()
    return {value_of(str(label).strip().casefold()) for label in np.unique(labels).tolist()}


def _is_labelled(
    name: str, labels: np.ndarray | None, trained: set[Hashable], reading: Reading
) -> bool:
    """Tells real labels from none, and from one placeholder such as -1 or test/images/."""
    if labels is None:
        if reading.private:
            raise InputError(
                f"{name} has no labels, and a private run may not leave a split out for that. "
                "Label it, or remove it."
            )
        return False
    own = _values(labels)
    if reading.private or len(own) > 1 or own <= trained:
        return True
    return bool(reading.classes) and StatedClasses(None, reading).place_of(labels[0]) is not None
