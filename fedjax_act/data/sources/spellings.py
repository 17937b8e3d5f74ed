"""Finding two names that are likely one, typed in two ways."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Iterator

from rapidfuzz.distance import OSA

from fedjax_act.data.sources.numerals import as_number

_SHORT = 3  # letters. In a name so short, each letter and mark counts, as in car or AB-.
_LONGEST = 64  # characters. Longer names are not typed by hand.
_ANSWERS = ({"y", "n"}, {"t", "f"}, {"m", "f"})  # Unlike an alphabet, these have no case.
_ROMAN = r"[ivx]+[abc]?"


def twins(names: Collection[str]) -> Iterator[tuple[str, str]]:
    """It yields the pairs that differ only in letter case, spaces or punctuation."""
    has_signs = any("+" in name for name in names)
    has_case = {name.casefold() for name in names} not in _ANSWERS
    first: dict[Hashable, str] = {}
    for name in names:
        if (other := first.setdefault(_essence(name, has_signs, has_case), name)) != name:
            yield other, name


def slips(suspects: Iterable[str], names: Iterable[str]) -> Iterator[tuple[str, str]]:
    """It yields each name with each of `suspects` that is a slip of the hand away from it."""
    # Names that are one slip apart share a shortened form, so not all pairs need comparing.
    by_form = defaultdict(list)
    for suspect in suspects:
        for form in _shortened(suspect):
            by_form[form].append(suspect)
    for name in names if by_form else ():
        near = (suspect for form in _shortened(name) for suspect in by_form.get(form, ()))
        yield from ((name, suspect) for suspect in dict.fromkeys(near) if _is_slip(name, suspect))


def _essence(name: str, has_signs: bool, has_case: bool) -> Hashable:
    """This is what remains of a name without the marks that carry no meaning."""
    name = name.strip()
    if (number := as_number(name.rstrip(".,;:!?"))) is not None:
        return number
    text = unicodedata.normalize("NFKC", name)
    letters = sum(character.isalnum() for character in text)
    if not letters or (len(name) == 1 and has_case):
        return (name,)
    if letters > 1 or not has_case:
        text = text.casefold()
    marks = "#%&@*'" if letters <= _SHORT else "#%&@"
    kept = []
    for piece in re.finditer(r"\d+|.", text, re.DOTALL):
        before, after = text[: piece.start()][-1:], text[piece.end() :][:1]
        if piece[0].isdecimal():
            kept.append(f"({piece[0].lstrip('0')})")
        elif piece[0] == "-":
            is_minus = after.isdecimal() and before in ("", " ", "_", "(", "[", "=")
            if is_minus or (not after.isalnum() and (has_signs or letters <= _SHORT)):
                kept.append("-")
        elif piece[0] in marks or unicodedata.category(piece[0])[0] in "LMNS":
            kept.append(piece[0])
    return ("".join(kept),)


def _words(name: str) -> list[str]:
    apart = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", unicodedata.normalize("NFKC", name))
    return re.findall(r"\d+|[^\W\d_]+", apart.casefold())


def _shortened(name: str) -> list[str]:
    text = "".join(_words(name))
    if len(text) > _LONGEST:
        return []
    return [text[:place] + text[place + 1 :] for place in range(len(text) + 1)]


def _is_slip(name: str, suspect: str) -> bool:
    ours, theirs = _words(name), _words(suspect)
    if len(ours) != len(theirs):
        return False
    differing = [pair for pair in zip(ours, theirs, strict=True) if pair[0] != pair[1]]
    if not differing:
        return _has_a_stray_mark(name, suspect)
    if len(differing) > 1:
        return False
    word, typed = differing[0]
    if OSA.distance(word, typed) != 1 or len(word) < _SHORT or word.isdecimal():
        return False
    # These are how real classes differ: stage II and III, typical and atypical, bear and pear.
    is_opposite = f"a{word}" == typed or f"a{typed}" == word
    if re.fullmatch(_ROMAN, word) or is_opposite or word[1:] == typed[1:]:
        return False
    # In a script with a sign for each syllable or word, another sign is another word.
    if unicodedata.east_asian_width(word[0]) == "W":
        return False
    if len(word) > _SHORT:
        return True
    # One other letter makes another short word, as in cat and car, or another acronym.
    return not name.isupper() and (set(typed) <= set(word) or typed == f"{word}s")


def _has_a_stray_mark(name: str, suspect: str) -> bool:
    """This holds for cat and cat*, but not for a grade, a sign or a comparison."""
    is_word = re.fullmatch(r"[^\d+]{3,}", name) and not name.isupper()
    return bool(is_word) and suspect[:-1] == name and suspect[-1] != "+"
