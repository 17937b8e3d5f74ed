"""The versions of the package and of its libraries, which a run records."""

import platform
from collections.abc import Sequence
from functools import cache
from importlib import metadata

__version__ = "0.3.0"

_LIBRARIES = ("jax", "jaxlib", "flax", "optax", "numpy", "orbax-checkpoint")
_DECISIVE = ("fedjax_act", "jax", "flax", "optax")  # They compute the numbers.


@cache
def versions() -> dict[str, str]:
    own = {"fedjax_act": __version__, "python": platform.python_version()}
    return own | {name: metadata.version(name) for name in _LIBRARIES}


def describe_versions(recorded: Sequence[dict[str, str]]) -> str:
    """Those that differ among runs, as in "jax 0.10.2 and 0.12.1", or nothing."""
    found = {n: dict.fromkeys(str(each[n]) for each in recorded if n in each) for n in _DECISIVE}
    return "; ".join(f"{name} {' and '.join(own)}" for name, own in found.items() if len(own) > 1)
