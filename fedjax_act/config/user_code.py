"""A user's own code, which an option names as `module:attribute` or Python passes as an object."""

import importlib
import inspect
import math
import sys
import traceback
from collections.abc import Callable, Generator, Hashable, Iterable
from contextlib import contextmanager
from functools import partial, reduce
from pathlib import Path
from typing import Any, TypeVar, cast

import flax.linen as nn
import optax
from flax import nnx

from fedjax_act.config.arguments import Arguments, check_taken, parameters_of
from fedjax_act.config.fingerprint import fingerprint, is_library_file
from fedjax_act.data.partitions.from_file import SplitFile, read_split_file
from fedjax_act.errors import InputError
from fedjax_act.federated.optimizers import check_optimizer
from fedjax_act.federated.rule import Rule
from fedjax_act.nn.activations import Activation
from fedjax_act.nn.modes import mode_values
from fedjax_act.nn.nnx import FromNNX, as_linen

CODE_OPTIONS = ("model", "act", "algorithm", "optimizer", "attack", "robust", "compression")
UNNAMED = "<object>"  # stands for the module of an object that has no name to import
# What a model may call each thing that it is offered.
_SPELLINGS = {
    "classes": ("classes", "num_classes", "n_classes"),
    "act": ("act", "activation", "act_fn", "activation_fn"),
    "norm": ("norm",),
    "width": ("width",),
    "dtype": ("dtype",),
}
# NNX's layers need the size of their input when they are made.
_SIZES: dict[str, Callable[[tuple[int, ...]], Any]] = {
    **dict.fromkeys(("in_channels", "input_channels"), lambda shape: shape[-1]),
    **dict.fromkeys(("in_features", "din"), math.prod),
    "input_shape": tuple,
}
_Result = TypeVar("_Result")


def is_reference(name: str) -> bool:
    return ":" in name and name.rpartition(":")[2][:1].isidentifier()  # top-k:0.01 is none.


def is_same_code(saved: str, given: str) -> bool:
    """A class that a script defined may since have moved to a module of its own."""
    return saved in (given, f"__main__:{given.partition(':')[2]}")


class UserCode:
    """Finds what a config's references name, for one command or one call of the library.

    `objects` holds what Python passed, by the name that the config has for it.
    """

    def __init__(
        self, objects: dict[str, Any] | None = None, checksums: dict[str, str] | None = None
    ) -> None:
        self.objects, self._checksums = objects or {}, checksums or {}
        self._known: dict[Hashable, Any] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        # A worker imports the rest itself, and perhaps after an edit.
        sent = {name: each for name, each in self._checksums.items() if name in self.objects}
        return UserCode, (self.objects, sent)

    def checksums(self, config: Any) -> dict[str, str]:
        """Of the user's code and split, by option. Ask before the code runs, and changes state."""
        code = self.code_checksums(config, CODE_OPTIONS)
        if not config.has_split_file:
            return code
        return code | {"partition": self.split_file(config.partition).checksum}

    def split_file(self, path: str) -> SplitFile:
        return self.remembered(_read_split_file, path)

    def code_checksums(self, config: Any, options: Iterable[str]) -> dict[str, str]:
        named = {name: getattr(config, name) for name in options}
        named = {option: name for option, name in named.items() if is_reference(name)}
        for option, name in named.items():
            if name not in self._checksums:
                self._checksums[name] = fingerprint(self.find(option, name))
        return {option: self._checksums[name] for option, name in named.items()}

    def remembered(self, function: Callable[..., _Result], *arguments: Hashable) -> _Result:
        """`function(*arguments, self)`, once. A name may mean other code in a later call."""
        if (key := (function, *arguments)) not in self._known:
            self._known[key] = function(*arguments, self)
        return self._known[key]

    def activation(self, reference: str) -> Activation:
        """A function, or a Linen class of which each layer gets its own."""
        found = self.find("act", reference)
        if isinstance(found, type) and issubclass(found, nn.Module):
            return lambda x: found()(x)
        return found

    def parameters(self, option: str, reference: str) -> dict[str, inspect.Parameter]:
        """Those of the class or function that makes a model or a rule. An instance has none."""
        found = self.find(option, reference)
        with blamed_on(f"--{option}", reference):
            if isinstance(found, type) and issubclass(found, nnx.Module):
                found = partial(found.__init__, cast(Any, None))  # Its metaclass hides those.
            named = {} if isinstance(found, nn.Module | nnx.Module | Rule) else parameters_of(found)
        return settable_fields(named) if option == "model" else named

    def offered_parameters(self, reference: str) -> dict[str, str]:
        """The model's own name for each of `_SPELLINGS` that it takes."""
        named = self.parameters("model", reference)
        return {ours: name for ours, all in _SPELLINGS.items() for name in all if name in named}

    def model(
        self, reference: str, arguments: Arguments, offered: dict[str, Any], shape: tuple[int, ...]
    ) -> nn.Module:
        """`shape` is that of one sample."""
        names, parameters = self.offered_parameters(reference), self.parameters("model", reference)
        offered = {names[name]: value for name, value in offered.items() if name in names}
        check_model_arguments(arguments, parameters, offered, reference)
        needed = {name for name, each in parameters.items() if each.default is each.empty}
        given = {n: size(shape) for n, size in _SIZES.items() if n in needed} | offered | arguments
        given = dict.fromkeys(mode_values(needed, train=False), False) | given  # Each call sets it.
        found = self.find("model", reference)
        if "rngs" not in parameters:
            kinds = nn.Module | nnx.Module
            return as_linen(self._make("model", reference, given, kinds, "Flax module"))
        norm: Any = given.get("norm")
        if norm:  # NNX makes a layer as `norm(features, rngs=rngs)`.
            given["norm"] = lambda *features, **rngs: nnx.bridge.ToNNX(norm())
        return FromNNX(lambda rngs: found(**given, rngs=rngs))

    def rule(self, reference: str, arguments: Arguments) -> Rule:
        parameters = self.parameters("algorithm", reference)
        check_taken("--algorithm-args", arguments, parameters, reference)
        return self._make("algorithm", reference, arguments, Rule, "fedjax_act.Rule")

    def optimizer(self, reference: str, rate: Any, factor: Any) -> optax.GradientTransformation:
        """A function gets the round's `rate`. A ready-made one's steps get its `factor`."""
        found = self.find("optimizer", reference)
        if self.is_ready_made(reference):
            return optax.chain(found, optax.scale(factor))
        with blamed_on("--optimizer", reference):
            return check_optimizer(found(rate) if callable(found) else found)

    def stage(self, option: str, reference: str, kind: type, **offered: Any) -> Any:
        """An instance of `kind`, or a function that makes one and may take what is `offered`."""
        found = self.find(option, reference)
        taken = self.parameters(option, reference) if callable(found) else {}
        arguments = {name: value for name, value in offered.items() if name in taken}
        if not (callable(found) or isinstance(found, kind)):
            raise InputError(f"--{option} {reference}: it is no fedjax_act.{kind.__name__}.")
        return self._make(option, reference, arguments, kind, f"fedjax_act.{kind.__name__}")

    def is_ready_made(self, optimizer: str) -> bool:
        """Whether the optimiser has a rate of its own."""
        found = is_reference(optimizer) and self.find("optimizer", optimizer)
        return isinstance(found, optax.GradientTransformation)

    def _make(
        self, option: str, reference: str, arguments: dict[str, Any], kind: Any, wanted: str
    ) -> Any:
        found = self.find(option, reference)
        with blamed_on(f"--{option}", reference):
            made = found if isinstance(found, kind) else found(**arguments)
            if not isinstance(made, kind):
                raise InputError(f"it gives a {type(made).__name__}, not a {wanted}.")
        return made

    def find(self, option: str, reference: str) -> Any:
        if reference in self.objects:
            return self.objects[reference]
        module, _, attribute = reference.rpartition(":")
        with blamed_on(f"--{option}", reference):
            in_main = hasattr(sys.modules["__main__"], attribute.partition(".")[0])
            if module == UNNAMED or (module == "__main__" and not in_main):
                raise InputError(
                    f"it was passed from Python, and cannot be imported. Pass it again, as in "
                    f"fa.run(resume=True, out=..., {option}=...)."
                    + f" Or move it to a module, and give --{option}=MODULE:{attribute}."
                    * (module != UNNAMED)
                )
            return reduce(getattr, attribute.split("."), _import(module))


def settable_fields(parameters: dict[str, inspect.Parameter]) -> dict[str, inspect.Parameter]:
    """Without those that Linen adds to every module."""
    return {name: each for name, each in parameters.items() if name not in ("parent", "name")}


def check_model_arguments(
    given: Arguments, parameters: dict[str, inspect.Parameter], offered: dict[str, Any], model: str
) -> None:
    for name in given.keys() & offered.keys():
        ours = next(ours for ours, all in _SPELLINGS.items() if name in all)
        source = {"classes": "the data", "dtype": "--precision"}.get(ours, f"--{ours}")
        raise InputError(f"--model-args: {model} gets {name} from {source}. Leave it out here.")
    free = {name: each for name, each in parameters.items() if name not in offered}
    check_taken("--model-args", given, free, model)


@contextmanager
def blamed_on(flag: str, reference: str) -> Generator[None]:
    """Any error as one message, with the user's own line in place of a traceback."""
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


def _import(module: str) -> Any:
    file = Path(module).expanduser().absolute() if module.endswith(".py") else None
    folder = str(file.parent if file else Path.cwd())
    if folder not in sys.path:  # Last, so that a user's random.py hides nothing from a library.
        sys.path.append(folder)
    if file and not file.is_file():
        raise InputError(f"there is no file {module}.")
    imported = importlib.import_module(file.stem if file else module)
    if file and Path(imported.__file__ or "").resolve() != file.resolve():
        raise InputError(f"another module is called {file.stem} already. Rename the file.")
    return imported
