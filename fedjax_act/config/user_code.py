"""A user's own code, which an option names as `module:attribute` or Python passes as an object."""

import importlib
import inspect
import sys
import traceback
from collections.abc import Callable, Collection, Generator, Hashable, Iterable
from contextlib import contextmanager
from functools import partial, reduce
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar, cast

import flax.linen as nn
import optax
from flax import nnx

from fedjax_act.config.arguments import parameters_of
from fedjax_act.config.fingerprint import fingerprint, is_library_file
from fedjax_act.config.registry import Entry, Registry
from fedjax_act.data.partitions.from_file import SplitFile, read_split_file
from fedjax_act.errors import InputError
from fedjax_act.federated.rule import Rule

if TYPE_CHECKING:
    from fedjax_act.data.sources.tabular.timing import TimingTable

CODE_OPTIONS = (
    *("task", "model", "act", "algorithm", "optimizer"),
    *("attack", "robust", "compression", "timing", "selection"),
)
UNNAMED = "<object>"  # stands for the module of an object that has no name to import
_Result = TypeVar("_Result")
_imported: set[str] = set()  # the users' modules that this process has run


def is_reference(name: str) -> bool:
    """Returns whether an option's value names a user's code."""
    return ":" in name and name.rpartition(":")[2][:1].isidentifier()  # top-k:0.01 is none.


def is_same_code(saved: str, given: str) -> bool:
    """Returns whether two names mean one thing. A script's class may have moved to a module."""
    return saved in (given, f"__main__:{given.partition(':')[2]}")


def has_imported_code() -> bool:
    """Returns whether a user's module has run in this process. It could have changed anything."""
    return bool(_imported)


class UserCode:
    """Finds what a config's references name, for one command or one call of the library.

    `objects` holds what Python passed, by the name that the config has for it.
    """

    def __init__(
        self, objects: dict[str, Any] | None = None, checksums: dict[str, str] | None = None
    ) -> None:
        self.objects = objects or {}
        self._checksums = checksums or {}
        self._known: dict[Hashable, Any] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        # A worker imports the rest itself, and perhaps after an edit.
        sent = {name: each for name, each in self._checksums.items() if name in self.objects}
        return UserCode, (self.objects, sent)

    def checksums(self, config: Any) -> dict[str, str]:
        """Returns the checksums of the user's code, split file and timing table, by option."""
        checksums = self.code_checksums(config, CODE_OPTIONS)
        if config.has_split_file:
            checksums["partition"] = self.split_file(config.partition).checksum
        if config.timing_table:
            checksums["timing_table"] = self.timing_table(config.timing_table).checksum
        return checksums

    def split_file(self, path: str) -> SplitFile:
        return self.remembered(_read_split_file, path)

    def timing_table(self, path: str) -> "TimingTable":
        return self.remembered(_read_timing_table, path)

    def code_checksums(self, config: Any, options: Iterable[str]) -> dict[str, str]:
        named = {name: getattr(config, name) for name in options}
        named = {option: name for option, name in named.items() if is_reference(name)}
        for option, name in named.items():
            if name not in self._checksums:
                self._checksums[name] = fingerprint(self.find(option, name))
        return {option: self._checksums[name] for option, name in named.items()}

    def remembered(self, function: Callable[..., _Result], *arguments: Hashable) -> _Result:
        """Calls `function(*arguments, self)` once. In a later command, the code may differ."""
        key = (function, *arguments)
        if key not in self._known:
            self._known[key] = function(*arguments, self)
        return self._known[key]

    def entry(self, registry: Registry, name: str, kind: type, **offered: Any) -> Entry:
        """Returns the registry's entry of this name, or else one that makes the user's `kind`.

        The factory gets those of the things `offered` that it names as its arguments.
        """
        option = registry.chooser
        if name in registry:
            built_in = registry[name]
            arguments = _taken(offered, parameters_of(built_in.factory))
            return Entry(partial(built_in.factory, **arguments), **built_in.options)
        wanted = f"fedjax_act.{kind.__name__}"
        found = self.find(option, name)
        if isinstance(found, kind):
            return Entry(lambda: found)
        if not callable(found):
            raise InputError(f"--{option} {name}: it is no {wanted}.")
        arguments = _taken(offered, self.parameters(option, name))
        return Entry(partial(self.make, option, name, arguments, kind, wanted))

    def parameters(self, option: str, reference: str) -> dict[str, inspect.Parameter]:
        """Returns those of the class or function that makes a part. An instance has none."""
        found = self.find(option, reference)
        if isinstance(found, nn.Module | nnx.Module | Rule):
            return {}
        if isinstance(found, type) and issubclass(found, nnx.Module):
            found = partial(found.__init__, cast(Any, None))  # Its metaclass hides those.
        with blamed_on(f"--{option}", reference):
            return parameters_of(found)

    def is_ready_made(self, optimizer: str) -> bool:
        """Returns whether the optimiser has a rate of its own."""
        if not is_reference(optimizer):
            return False
        return isinstance(self.find("optimizer", optimizer), optax.GradientTransformation)

    def make(
        self, option: str, reference: str, arguments: dict[str, Any], kind: Any, wanted: str
    ) -> Any:
        """Returns the instance of `kind` that the reference is, or makes from `arguments`."""
        found = self.find(option, reference)
        with blamed_on(f"--{option}", reference):
            made = found if isinstance(found, kind) else found(**arguments)
            if not isinstance(made, kind):
                raise InputError(f"it gives a {type(made).__name__}, not a {wanted}.")
        return made

    def find(self, option: str, reference: str) -> Any:
        """Returns the object that Python passed under this name, or else imports it."""
        if reference in self.objects:
            return self.objects[reference]
        module, _, attribute = reference.rpartition(":")
        with blamed_on(f"--{option}", reference):
            in_main = hasattr(sys.modules["__main__"], attribute.partition(".")[0])
            if module == UNNAMED or (module == "__main__" and not in_main):
                advice = f"Pass it again, as in fa.run(resume=True, out=..., {option}=...)."
                if module != UNNAMED:
                    advice += f" Or move it to a module, and give --{option}=MODULE:{attribute}."
                raise InputError(f"it was passed from Python, and cannot be imported. {advice}")
            return reduce(getattr, attribute.split("."), _import(module))


def _taken(offered: dict[str, Any], parameters: Collection[str]) -> dict[str, Any]:
    return {name: value for name, value in offered.items() if name in parameters}


@contextmanager
def blamed_on(flag: str, reference: str) -> Generator[None]:
    """Raises any error as one message, with the user's own line in place of a traceback."""
    try:
        yield
    except InputError as error:
        cause = str(error).removeprefix(f"{flag} {reference}: ")  # An inner block may have said it.
        raise InputError(f"{flag} {reference}: {cause}") from error.__cause__
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        own = [frame for frame in frames[2:] if not is_library_file(frame.filename)]
        place = f" (line {own[-1].lineno} of {own[-1].filename})" if own else ""
        cause = str(error).partition("\n")[0]
        raise InputError(f"{flag} {reference}: {type(error).__name__}: {cause}{place}") from error


def _read_split_file(path: str, code: UserCode) -> SplitFile:
    return read_split_file(path)


def _read_timing_table(path: str, code: UserCode) -> "TimingTable":
    from fedjax_act.data.sources.tabular.timing import read_timing_table  # Arrow is slow to import.

    with blamed_on("--timing", path):
        return read_timing_table(Path(path).expanduser())


def _import(module: str) -> Any:
    file = Path(module).expanduser().absolute() if module.endswith(".py") else None
    folder = str(file.parent if file else Path.cwd())
    if folder not in sys.path:  # Last, so that a user's random.py hides nothing from a library.
        sys.path.append(folder)
    if file and not file.is_file():
        raise InputError(f"there is no file {module}.")
    _imported.add(module)
    imported = importlib.import_module(file.stem if file else module)
    if file and Path(imported.__file__ or "").resolve() != file.resolve():
        raise InputError(f"another module is called {file.stem} already. Rename the file.")
    return imported
