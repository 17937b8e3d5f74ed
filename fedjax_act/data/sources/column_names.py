"""Comparing a column's name with the usual names, and with one that the user typed."""

import re

from fedjax_act.data.sources.labels import some
from fedjax_act.errors import InputError, suggestion

LABEL = r"(class|fine)?labels?|(label|class|category)(id|name)?|targets?|y"


def plain(name: str) -> str:
    return re.sub(r"[\W_]", "", name.casefold())


def words(name: str) -> list[str]:
    return re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).casefold())


def named(names: list[str], wanted: str, flag: str) -> str:
    if len(fitting := _fitting(names, wanted)) != 1:
        raise InputError(
            f"{flag} is {wanted!r}, which is not one column.{suggestion(wanted, names)} "
            f"The columns are {some(names, 40)}."
        )
    return fitting[0]


def all_named(names: list[str], wanted: str, flag: str) -> list[str]:
    """`wanted` is one column, or several between commas, of which FIRST..LAST is a range."""
    if len(_fitting(names, wanted)) == 1:
        return [named(names, wanted, flag)]
    found = []
    for piece in filter(str.strip, wanted.split(",")):
        ends = [piece] if _fitting(names, piece) else piece.split("..", 1)
        places = sorted(names.index(named(names, end, flag)) for end in ends)
        found += names[places[0] : places[-1] + 1]
    return found or [named(names, wanted, flag)]


def ambiguous(problem: str, flag: str, names: list[str]) -> InputError:
    return InputError(f"{problem}. Name it with {flag}. The columns are {some(names, 40)}.")


def _fitting(names: list[str], wanted: str) -> list[str]:
    return [wanted] if wanted in names else [n for n in names if plain(n) == plain(wanted)]
