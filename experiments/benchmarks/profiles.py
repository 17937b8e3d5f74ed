"""Reading where the time went from a trace of JAX's profiler."""

import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax

_KEPT = 20
_CONTAINERS = "while", "call", "conditional"  # Their time is that of the operations inside.


def time_by_kernel(folder: str) -> dict[str, Any]:
    """Returns the seconds in all kernels, and in the slowest. Numbered copies count as one."""
    [trace] = Path(folder).rglob("*.xplane.pb")
    nanoseconds, calls = Counter[str](), Counter[str]()
    for event in _kernels(jax.profiler.ProfileData.from_file(str(trace))):
        name = re.sub(r"([._]\d+|\.clone)+$", "", event.name)[:120]
        if name not in _CONTAINERS:
            nanoseconds[name] += event.duration_ns
            calls[name] += 1
    slowest = [
        {"name": name, "seconds": round(spent / 1e9, 6), "calls": calls[name]}
        for name, spent in nanoseconds.most_common(_KEPT)
    ]
    return {"kernel_seconds": round(nanoseconds.total() / 1e9, 4), "kernels": slowest}


def _kernels(profile: Any) -> Iterator[Any]:
    """Yields what ran on a GPU's streams, or else XLA's operations on the CPU."""
    on_gpu = jax.default_backend() == "gpu"
    for plane in profile.planes:
        for line in plane.lines:
            if not on_gpu:
                yield from (event for event in line.events if "hlo_op" in dict(event.stats))
            elif plane.name.startswith("/device:GPU") and line.name.startswith("Stream"):
                yield from line.events
