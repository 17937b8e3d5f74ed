"""The versions of the package and of its libraries, which a run records."""

import platform
import time
from collections.abc import Sequence
from functools import cache
from importlib import metadata

__version__ = "0.3.0"
IMPORTED_AT = time.time() - 1  # with a margin, since file systems keep coarser times

_LIBRARIES = ("jax", "jaxlib", "flax", "optax", "numpy", "orbax-checkpoint")
_DECISIVE = ("fedjax_act", "jax", "flax", "optax")  # They compute the numbers.


@cache
def versions() -> dict[str, str]:
    own = {"fedjax_act": __version__, "python": platform.python_version()}
    return own | {name: metadata.version(name) for name in _LIBRARIES}


def describe_versions(recorded: Sequence[dict[str, str]]) -> str:
    """Names the versions that differ among runs, as in "jax 0.10.2 and 0.12.1", if any do."""
    differences = []
    for name in _DECISIVE:
        found = dict.fromkeys(str(run[name]) for run in recorded if name in run)
        if len(found) > 1:
            differences.append(f"{name} {' and '.join(found)}")
    return "; ".join(differences)
