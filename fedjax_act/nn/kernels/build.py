"""Whether the compiled kernels are used, and building them on first use for this very machine."""

import ctypes
import functools
import hashlib
import logging
import os
import platform
import shlex
import subprocess
import tempfile
from importlib import metadata
from pathlib import Path

import jax

from fedjax_act.data.sources.download import cache_folder
from fedjax_act.errors import InputError, check_choice

CHOICE_VARIABLE = "FEDJAX_ACT_KERNELS"
FOLDER_VARIABLE = "FEDJAX_ACT_KERNEL_CACHE"
CHOICES = ("auto", "compiled", "jax")
SOURCE = Path(__file__).with_name("cpp")

# `with kernel_choice(name)` overrides the variable for what is traced inside.
kernel_choice = jax.make_user_context(None)

_HANDLERS = ("layer", "product", "threefry", "copy", "scan", "next_step")
_FLAGS = (
    "-mcpu=native" if platform.machine() in ("aarch64", "arm64") else "-march=native",
    *("-std=c++17", "-O2", "-ffp-contract=fast", "-fPIC", "-fvisibility=hidden", "-pthread"),
)


class BuildError(Exception):
    """The kernels could not be built or loaded. The message goes on from "because"."""


def uses_kernels() -> bool:
    """Returns whether layers that are traced now call the compiled kernels. It may build them."""
    chosen = kernel_choice.value or os.environ.get(CHOICE_VARIABLE) or "auto"
    choice = check_choice(CHOICE_VARIABLE, chosen, CHOICES)
    if choice == "jax" or jax.default_backend() != "cpu":
        return False
    outcome = _load()
    if not isinstance(outcome, BuildError):
        return True
    if choice == "compiled":
        raise InputError(f"{CHOICE_VARIABLE} asks for the compiled kernels, but {outcome}")
    _warn_once(outcome)
    return False


def target(handler: str = "layer") -> str:
    """Returns the name by which XLA calls one of the handlers in handlers.cc."""
    library()
    return _target_name(handler)


def library() -> ctypes.CDLL:
    """Returns the loaded kernels."""
    outcome = _load()
    if isinstance(outcome, BuildError):
        raise outcome
    return outcome


def kernel_folder() -> Path:
    chosen = os.environ.get(FOLDER_VARIABLE)
    return Path(chosen).expanduser() if chosen else cache_folder() / "kernels"


@functools.cache
def _warn_once(problem: BuildError) -> None:
    logging.getLogger("fedjax_act").warning(
        "Layers run in plain JAX, which is slower than the compiled kernels, because %s "
        "%s=jax accepts that in silence.",
        problem,
        CHOICE_VARIABLE,
    )


@functools.cache
def _load() -> ctypes.CDLL | BuildError:
    try:
        loaded = ctypes.CDLL(str(find_or_build().resolve()))
    except BuildError as error:
        return error
    except OSError as error:
        return BuildError(f"{kernel_folder()} cannot hold them ({error}). Set {FOLDER_VARIABLE}.")
    for handler in _HANDLERS:
        function = jax.ffi.pycapsule(loaded[f"fedjax_act_{handler}"])
        jax.ffi.register_ffi_target(_target_name(handler), function, platform="cpu")
    return loaded


@functools.cache
def _target_name(handler: str) -> str:
    # With the source in the name, JAX's cache never pairs a program with other kernels.
    return f"fedjax_act_{handler}_{_source_digest()}"


def find_or_build() -> Path:
    """Returns the binary for this processor, compiler, C library, jaxlib and source."""
    # The predefined macros name the compiler's version and each feature of this processor.
    macros = sorted(_compile("-dM", "-E", "-x", "c++", os.devnull).splitlines())
    system = *_command(), *macros, *platform.libc_ver(), metadata.version("jaxlib")
    key = _digest(" ".join([*system, _source_digest()]).encode())
    folder = kernel_folder()
    for path in folder.glob(f"{key}-*.so"):
        if path.stem == f"{key}-{_digest(path.read_bytes())}":  # Loading half a file would crash.
            return path
    folder.mkdir(parents=True, exist_ok=True)
    # Processes that start together each build their own, and rename it in one step.
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        built = Path(scratch) / "kernels.so"
        headers = "-isystem", jax.ffi.include_dir()
        _compile("-shared", *headers, str(SOURCE / "handlers.cc"), "-o", str(built))
        return built.replace(folder / f"{key}-{_digest(built.read_bytes())}.so")


def _command() -> list[str]:
    return [*shlex.split(os.environ.get("CXX") or "c++"), *_FLAGS]


def _compile(*arguments: str) -> str:
    compiler, *flags = _command()
    try:
        done = subprocess.run(
            [compiler, *flags, *arguments], capture_output=True, text=True, errors="replace"
        )
    except OSError as error:
        raise BuildError(
            f"the C++ compiler {compiler} cannot be run ({error.strerror}). "
            "Install g++ or clang++, or set CXX."
        ) from error
    if done.returncode:
        errors = [line for line in done.stderr.splitlines() if "error" in line]
        cause = errors[0] if errors else done.stderr.strip() or f"exit code {done.returncode}"
        raise BuildError(f"{compiler} could not build them ({cause}). CXX can name another.")
    return done.stdout


def _source_digest() -> str:
    return _digest(b"".join(path.read_bytes() for path in sorted(SOURCE.glob("*.[hc]*"))))


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]
