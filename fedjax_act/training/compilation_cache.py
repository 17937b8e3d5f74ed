"""JAX's persistent cache, so that a later process need not compile the same round again."""

import os
from collections.abc import Generator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import jax
from jax.experimental.compilation_cache import compilation_cache

from fedjax_act.data.sources.download import cache_folder

_FOLDER = "jax_compilation_cache_dir"
_LIMIT = "jax_compilation_cache_max_size"
_THRESHOLD = "jax_persistent_cache_min_compile_time_secs"
_MOST_BYTES = 2 * 10**9
_JAXS_THRESHOLD, _OUR_THRESHOLD = 1.0, 0.1  # seconds. JAX's would keep nothing of a small run.


@contextmanager
def kept_compilations() -> Generator[None]:
    """Makes JAX keep what it compiles in our cache folder, unless the user gave it another."""
    folder = cache_folder() / "compilations"
    usual = jax.config.values
    settings: dict[str, Any] = {}
    if usual[_FOLDER] is None and _is_usable(folder):
        settings |= {_FOLDER: str(folder), _LIMIT: _MOST_BYTES}
    if usual[_THRESHOLD] == _JAXS_THRESHOLD:
        settings[_THRESHOLD] = _OUR_THRESHOLD
    _use(settings)
    try:
        yield
    finally:
        _use({name: usual[name] for name in settings})


def compilations_folder() -> Path | None:
    """Returns the folder in which JAX keeps compilations now, if it does so on this machine."""
    folder = jax.config.values[_FOLDER]
    if not folder or "://" in folder or not jax.config.values["jax_enable_compilation_cache"]:
        return None
    return Path(folder)


def _is_usable(folder: Path) -> bool:
    """Makes the folder if it can, and returns whether it can be written."""
    with suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    return os.access(folder, os.W_OK)


def _use(settings: dict[str, Any]) -> None:
    for name, value in settings.items():
        jax.config.update(name, value)
    if _FOLDER in settings:
        compilation_cache.reset_cache()  # JAX reads the folder only at its first compilation.
