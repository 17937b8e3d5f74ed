"""A checksum of a user's class, function or object, with all of their own code that it reaches.

It follows what is loaded, and not whole files. So it stays the same after a change to a comment,
to the layout, or to anything else in a script, and it changes with a helper in another file.
"""

import ast
import dis
import hashlib
import importlib.util
import inspect
import linecache
import sys
import sysconfig
import types
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import is_dataclass
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from fedjax_act.federated.rule import Rule

_LIBRARIES = ("site-packages", "dist-packages", "<frozen", "<string>")
_FOLDERS = (sysconfig.get_path("stdlib"), f"{Path(__file__).parents[1]}/")
_VERSIONED = ("fedjax_act", "flax", "jax", "optax")  # A run records their versions.
_COLLECTING = {"append", "extend", "add", "setdefault"}
_BOOKKEEPING = ("_abc_", "_pytree_", "_object_", "_state", "_id", "_parent_ref", "_compact_name")


def is_library_file(name: str) -> bool:
    return name.startswith(_FOLDERS) or any(part in name for part in _LIBRARIES)


def fingerprint(value: Any) -> str:
    """Equal for objects that were made alike, in any process. A pickle is not."""
    package = str(getattr(value, "__module__", "")).partition(".")[0]
    known = package in _VERSIONED or package in sys.stdlib_module_names
    walk = _Walk(None if known else package)
    return hashlib.sha256(repr([*walk.contents(value)]).encode()).hexdigest()


class _Walk:
    def __init__(self, package: str | None) -> None:
        self._package = package  # It is the user's even where it is installed as a library.
        self._seen: dict[int, Any] = {}

    def contents(self, value: Any) -> Iterator[Any]:
        if type(value) in (str, bytes, int, float, bool, complex, type(None)):
            yield value
        elif isinstance(value, np.ndarray | np.generic | jax.Array):
            if isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jax.dtypes.prng_key):
                value = jax.random.key_data(value)
            array = np.asarray(value)
            yield array.shape, hashlib.sha256(array.tobytes()).hexdigest()
        elif isinstance(value, types.ModuleType):
            yield "a module" if self._is_own(value.__name__) else value.__name__
        elif self._is_library_name(value):
            yield value.__name__
        elif id(value) not in self._seen:
            self._seen[id(value)] = value  # Held, so that no later part gets its id.
            for part in self._parts(value):
                yield from self.contents(part)

    def _is_own(self, module: Any) -> bool:
        if module == "__main__" or str(module).partition(".")[0] == self._package:
            return True
        if module not in sys.modules:  # Such as code that was loaded from a path.
            return True
        file = getattr(sys.modules[module], "__file__", None)
        return file is not None and not is_library_file(file)

    def _is_library_name(self, value: Any) -> bool:
        """What a library makes on demand, such as an optimiser's steps, is no name of its own."""
        if isinstance(value, nn.Module | nnx.Module) or not callable(value):
            return False
        name = getattr(value, "__qualname__", getattr(value, "__name__", "<locals>"))
        module = getattr(value, "__module__", None) or "builtins"
        return "<" not in name and not self._is_own(module)

    def _parts(self, value: Any) -> list[Any]:
        match value:
            case nn.Module():
                fields = value.__dataclass_fields__.keys() - {"parent", "name"}  # type: ignore
                return [type(value), {name: getattr(value, name) for name in sorted(fields)}]
            case nnx.Variable():
                return [type(value), value.get_value()]
            case Mapping():
                return [*value.keys(), *value.values()]
            case list() | tuple():
                return list(value)
            case set() | frozenset():
                return sorted(value, key=repr)
            case partial():
                return [value.func, value.args, value.keywords]
            case types.MethodType():
                return [value.__func__, value.__self__]
            case property() | cached_property():
                return [getattr(value, "fget", None) or getattr(value, "func", None)]
            case type():
                return [value.__bases__, self._members(value)]
            case _ if hasattr(type(value), "__wrapped__") or "__wrapped__" in _attributes(value):
                own = isinstance(value, types.FunctionType) and self._is_written(value)
                return [inspect.unwrap(value), *(self._function(value) if own else ())]
            case types.FunctionType():
                return self._function(value)
            case Path():
                return [str(value)]
        is_settings = is_dataclass(value) or isinstance(value, Rule | types.SimpleNamespace)
        if self._is_own(type(value).__module__) or callable(value) or is_settings:
            return [type(value), _attributes(value)]
        return [type(value), str(value) if isinstance(value, np.dtype) else None]

    def _is_written(self, function: types.FunctionType) -> bool:
        """By the user, and not by a decorator or a dataclass."""
        return self._is_own(function.__globals__.get("__name__")) and (
            function.__code__.co_filename != "<string>"
        )

    def _members(self, kind: type) -> dict[str, Any]:
        def counts(name: str, member: Any) -> bool:
            if not name.startswith("__"):
                return name not in ("name", "parent", "scope")
            while hasattr(member, "__wrapped__"):
                member = member.__wrapped__
            written = isinstance(member, types.FunctionType) and self._is_written(member)
            return written and not name.startswith("__annotate")

        return {name: each for name, each in _attributes(kind).items() if counts(name, each)}

    def _function(self, function: types.FunctionType) -> list[Any]:
        held = {}
        for name, cell in zip(
            function.__code__.co_freevars, function.__closure__ or (), strict=True
        ):
            with suppress(ValueError):  # It is not set yet.
                held[name] = cell.cell_contents
        defaults = [function.__defaults__, function.__kwdefaults__]
        if not self._is_written(function):
            return [function.__qualname__, defaults, held]
        steps = [step for code in _within(function.__code__) for step in dis.get_instructions(code)]
        words = {step.argval for step in steps if isinstance(step.argval, str)}
        for step in steps:
            if step.opname in ("LOAD_GLOBAL", "LOAD_NAME") and step.argval in function.__globals__:
                held[step.argval] = function.__globals__[step.argval]
            elif step.opname == "IMPORT_NAME":
                held[f"import {step.argval}"] = _imported(step.argval, function.__globals__)
        # What it writes to is a counter or a log, and no setting.
        written = {step.argval for step in steps if step.opname in ("STORE_GLOBAL", "STORE_DEREF")}
        logs = (list, set) if words & _COLLECTING else ()
        used = {
            name: self._used_part(each, words, 3)
            for name, each in sorted(held.items())
            if name not in written and not isinstance(each, logs)
        }
        return [_text_of(function.__code__), defaults, used]

    def _used_part(self, value: Any, words: set[str], depth: int) -> Any:
        """Of a module, a script's arguments or a dict of settings, only what the code names."""
        if isinstance(value, types.ModuleType):
            if not (depth and self._is_own(value.__name__)):
                return value
        elif callable(value) or not (isinstance(value, dict) or _attributes(value)):
            return value
        entries = value if isinstance(value, dict) else _attributes(value)
        named = sorted(words & entries.keys()) if depth else []
        if not named or any(callable(getattr(type(value), word, None)) for word in words):
            return value
        return {name: self._used_part(entries[name], words, depth - 1) for name in named}


def _attributes(value: Any) -> dict[str, Any]:
    found = getattr(value, "__dict__", {})
    return {name: found[name] for name in sorted(found) if not name.startswith(_BOOKKEEPING)}


def _imported(name: str, importer: dict[str, Any]) -> types.ModuleType | None:
    """A module that a function imports only when it runs."""
    for full in (name, f"{importer.get('__package__')}.{name}".rstrip(".")):
        with suppress(ImportError, ValueError):
            spec = importlib.util.find_spec(full)
            if spec and spec.has_location and not is_library_file(str(spec.origin)):
                return importlib.import_module(full)
    return None


def _within(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _within(constant)


def _text_of(code: types.CodeType) -> Any:
    """Its source in a standard form, which unlike bytecode is the same under every Python.

    A file may have been edited since it was loaded, and then only the bytecode tells what runs.
    """
    linecache.checkcache(code.co_filename)
    known = _definitions("".join(linecache.getlines(code.co_filename)))
    return known.get(code) or [
        (each.co_code, each.co_names, [c for c in each.co_consts if type(c) is not types.CodeType])
        for each in _within(code)
    ]


@cache
def _definitions(source: str) -> dict[types.CodeType, str]:
    try:
        tree = ast.parse(source)
        compiled = compile(tree, "", "exec", dont_inherit=True)
    except (SyntaxError, ValueError):
        return {}
    by_line: dict[int, list[ast.AST]] = {}
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.Lambda):
            first = [*getattr(node, "decorator_list", ()), node][0]
            by_line.setdefault(first.lineno, []).append(node)
        if isinstance(node, ast.FunctionDef | ast.ClassDef) and ast.get_docstring(node) is not None:
            node.body = node.body[1:] or [ast.Pass()]
    return {
        code: ast.unparse(nodes[0])
        for code in _within(compiled)
        if len(nodes := by_line.get(code.co_firstlineno, [])) == 1
    }
