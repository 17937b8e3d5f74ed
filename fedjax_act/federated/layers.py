"""The one way in which a pattern names a model's layers."""

import re
from collections.abc import Collection, Sequence
from fnmatch import fnmatchcase
from typing import Any, TypeAlias

from fedjax_act.errors import InputError
from fedjax_act.federated.loss import Variables
from fedjax_act.trees import leaf_paths

Path: TypeAlias = tuple[str, ...]  # of an array within its collection, such as ("head", "bias")


def matching(paths: Collection[Path], pattern: str) -> list[Path]:
    """Returns the arrays that a name or a shell pattern covers, with all that is inside a layer.

    So "fc" is the layer fc, and not fc_out. Only a pattern that fits no name as it stands is read
    as PyTorch's name for nested layers: "layer1.0" then covers layer1_0_conv1 and its siblings.
    """

    def fits(path: Path, separators: str) -> bool:
        name = re.sub(separators, "/", "/".join(map(str, path)))
        wanted = re.sub(separators, "/", pattern)
        return fnmatchcase(name, wanted) or fnmatchcase(name, f"{wanted}/*")

    if exact := [path for path in paths if fits(path, "[./]")]:
        return exact
    return [path for path in paths if fits(path, "[./_]")]


def covered(paths: Collection[Path], patterns: Sequence[str]) -> set[Path]:
    """Returns the arrays that the patterns cover. One with "!" takes its arrays out again.

    If the first has a "!", they start from all arrays.
    """
    chosen = set(paths) if patterns and patterns[0].startswith("!") else set()
    for pattern in patterns:
        fitting = matching(paths, pattern.lstrip("!"))
        if not fitting:
            layers = sorted({str(path[0]) for path in paths})
            raise InputError(f"no parameter fits {pattern!r}. The layers are {', '.join(layers)}.")
        chosen = chosen - set(fitting) if pattern.startswith("!") else chosen | set(fitting)
    return chosen


def head_patterns(layers: Any, variables: Variables) -> list[str]:
    """Returns the patterns in a rule's `layers`, which may stand between commas.

    Without any, it is "head", or else the last of Flax's "Dense_0", "Dense_1" and so on.
    """
    if layers:
        given = layers if isinstance(layers, tuple | list) else str(layers).split(",")
        return [str(pattern).strip() for pattern in given]
    names = _layers_of(variables)
    dense = [name for name in names if re.fullmatch(r"Dense_\d+", name)]
    if "head" in names or not dense:
        return ["head"]
    return [max(dense, key=lambda name: int(name.removeprefix("Dense_")))]


def head_paths(rule: str, layers: Any, variables: Variables) -> set[Path]:
    """Returns the arrays of a rule's `layers`, in any collection, so that statistics go along."""
    paths = [path[1:] for path in leaf_paths(variables)]
    found = set()
    for pattern in head_patterns(layers, variables):
        fitting = matching(paths, pattern)
        if not fitting:
            raise InputError(
                f"{rule} finds no layer {pattern!r} that trains. Give `layers` some of these: "
                f"{', '.join(sorted(_layers_of(variables)))}."
            )
        found.update(fitting)
    return found


def _layers_of(variables: Variables) -> set[str]:
    return {"/".join(path[1:-1] or path[1:]) for path in leaf_paths(variables)}
