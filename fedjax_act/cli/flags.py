"""Parsing a command's flags, which are the fields of a dataclass."""

import contextlib
import re
from collections.abc import Callable, Sequence
from dataclasses import Field, fields
from typing import Any

import tyro
from tyro.constructors import ConstructorRegistry, PrimitiveConstructorSpec, PrimitiveTypeInfo

from fedjax_act.config.arguments import Arguments
from fedjax_act.config.options import flag_of
from fedjax_act.errors import InputError, suggestion
from fedjax_act.training.request import check_keywords

_NUMBERS = tuple[float, ...]


def parse_flags(
    declared: type, arguments: Sequence[str], program: str, description: str
) -> dict[str, Any]:
    """The checked values of the flags that were typed, and of no others."""
    typed = _typed_names(declared, arguments)
    arguments, named = _take_lists(declared, arguments)
    flags = tyro.cli(
        declared,
        args=arguments,
        prog=program,
        description=description,
        registry=_registry(),
        config=(
            tyro.conf.DisallowNone,
        ),  # So that a switch that may be left out has its --no- form.
    )
    positional = [field.name for field in fields(declared) if _is_positional(field)]
    values = {name: getattr(flags, name) for name in (*typed, *positional)}
    return check_keywords(declared, values | named)


def _take_lists(declared: type, arguments: Sequence[str]) -> tuple[list[str], dict[str, list[Any]]]:
    """Takes out NAME=VALUE words and lists of numbers.

    Of the first, tyro would keep only a flag's last mention, and it takes -1 for a flag.
    """
    lists = {flag_of(f.name): f for f in fields(declared) if f.type in (Arguments, _NUMBERS)}
    rest, named, open_list = [], {}, None
    for argument in arguments:
        flag, _, value = argument.partition("=")
        if flag.replace("_", "-") in lists:
            open_list, argument = lists[flag.replace("_", "-")], value
        elif open_list is None or re.match(r"-[^\d.]", argument):
            open_list = None
            rest.append(argument)
            continue
        words = named.setdefault(open_list.name, [])
        if open_list.type == _NUMBERS:
            words += map(_number, argument.replace(",", " ").split())
        elif argument:
            words.append(argument)
    return rest, named


def _is_switch(field: Field[Any]) -> bool:
    return field.type in (bool, bool | None)


def _is_positional(field: Field[Any]) -> bool:
    return field.type == tyro.conf.Positional[tuple[str, ...]]


def _typed_names(declared: type, arguments: Sequence[str]) -> list[str]:
    """Checked here, because tyro offers no fix for most misspelt flags."""
    names = {flag_of(field.name): field for field in fields(declared) if not _is_positional(field)}
    names |= {f"--no-{flag[2:]}": field for flag, field in names.items() if _is_switch(field)}
    typed = []
    for argument, following in zip(arguments, [*arguments[1:], "--"], strict=False):
        flag, has_value, _ = argument.replace("_", "-").partition("=")
        if not flag.startswith("--") or flag == "--help":
            continue
        if flag not in names:
            hint = suggestion(flag.lower(), [*names, "--help"]) or " --help lists them."
            raise InputError(f"{flag} is not a flag.{hint}")
        field = names[flag]
        if _is_switch(field) and has_value:
            switch = flag_of(field.name)
            raise InputError(f"{flag} takes no value. Write {switch} or --no-{switch[2:]}.")
        may_be_bare = _is_switch(field) or field.type in (tuple[int, ...], tuple[str, ...])
        if not (may_be_bare or has_value) and following.startswith("--"):
            raise InputError(f"{flag} needs a value.")
        typed.append(field.name)
    return typed


def _registry() -> ConstructorRegistry:
    registry = ConstructorRegistry()

    @registry.primitive_rule
    def _(info: PrimitiveTypeInfo) -> PrimitiveConstructorSpec[Any] | None:
        if info.type in (int, float, int | None, float | None):
            return _one_word("N", _number)
        if info.type == _NUMBERS:
            return _one_word("N ...", str)
        if info.type is Arguments:
            return _one_word("NAME=VALUE ...", str)
        # tyro would read the word None, as in --norm=None, as unset.
        return _one_word("STR", str) if info.type == str | None else None

    return registry


def _one_word(metavar: str, read: Callable[[str], Any]) -> PrimitiveConstructorSpec[Any]:
    return PrimitiveConstructorSpec(
        nargs=1,
        metavar=metavar,
        instance_from_str=lambda words: read(words[0]),
        is_instance=lambda _: True,
        str_from_instance=lambda value: [str(value)],
    )


def _number(word: str) -> int | float | str | None:
    """A bad number stays text, so that the option's own rule explains what is wrong."""
    for kind in (int, float):
        with contextlib.suppress(ValueError):
            return kind(word)
    return None if word.lower() == "none" else word
