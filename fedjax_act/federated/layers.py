"""The one way in which a pattern names a model's layers."""

import re
from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import TypeAlias

Path: TypeAlias = tuple[str, ...]  # of an array within its collection, such as ("head", "bias")


def matching(paths: Iterable[Path], pattern: str) -> list[Path]:
    """Returns the arrays that a name or a shell pattern covers, with all that is inside a layer.

    So "fc" is the layer fc, and not fc_out. Only a pattern that fits no name as it stands is read
    as PyTorch's name for nested layers: "layer1.0" then covers layer1_0_conv1 and its siblings.
    """
    paths = list(paths)
    return matching_at(paths, pattern, "./") or matching_at(paths, pattern, "./_")


def matching_at(paths: Iterable[Path], pattern: str, separators: str) -> list[Path]:
    """Returns those that fit, where each of `separators` stands between two levels of layers."""
    separator = re.compile(f"[{separators}]")
    pattern = separator.sub("/", pattern)

    def fits(path: Path) -> bool:
        name = separator.sub("/", "/".join(map(str, path)))
        return fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}/*")

    return list(filter(fits, paths))
