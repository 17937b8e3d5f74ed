"""A checkpoint's `contents.json`: each array's name and checksum, and the options that made it."""

import hashlib
import json
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

from fedjax_act.data.memory import row_blocks
from fedjax_act.trees import PyTree, leaf_paths

CONTENTS = "contents.json"


def leaf_names(tree: PyTree) -> list[str]:
    """Returns names such as "mu/head/bias", which say nothing of a state's place in a chain.

    Where two are the same, their classes tell them apart, and only then their order.
    """
    found = list(_leaves(tree, (), ()))
    uses = Counter(path for path, _ in found)
    seen: Counter[str] = Counter()
    names = []
    for path, classes in found:
        name = path if uses[path] == 1 else f"{classes}:{path}"
        seen[name] += 1
        names.append(name if seen[name] == 1 else f"{name}#{seen[name]}")
    return names


def checksums(stored: PyTree) -> dict[str, str]:
    """Returns a digest of each array's type, shape and bytes, by its place in the checkpoint."""

    def checksum(leaf: Any) -> str:
        array = np.asarray(leaf)
        digest = hashlib.sha256(f"{array.dtype}{array.shape}".encode())
        values = np.ascontiguousarray(array).reshape(-1)
        for block in row_blocks(values):
            digest.update(values[block].view(np.uint8).data)
        return digest.hexdigest()[:16]

    leaves = zip(leaf_paths(stored), jax.tree.leaves(stored), strict=True)
    return {"/".join(path): checksum(leaf) for path, leaf in leaves}


def write_contents(checkpoint: Path, **contents: Any) -> None:
    (checkpoint / CONTENTS).write_text(json.dumps({**contents, "checksum": own_checksum(contents)}))


def read_contents(checkpoint: Path) -> dict[str, Any]:
    """Returns an empty dict if there is no file, and raises `ValueError` if it has changed."""
    if not (checkpoint / CONTENTS).exists():
        return {}
    contents = json.loads((checkpoint / CONTENTS).read_bytes())
    if not isinstance(contents, dict) or contents.pop("checksum", 0) != own_checksum(contents):
        raise ValueError(f"{CONTENTS} does not match its checksum")
    return contents


def own_checksum(contents: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(contents, sort_keys=True).encode()).hexdigest()[:16]


def _leaves(
    node: PyTree, path: tuple[str, ...], classes: tuple[str, ...]
) -> Iterator[tuple[str, str]]:
    """Yields each leaf's path, without places in sequences, and the classes that hold it."""
    children = jax.tree.leaves_with_path(node, lambda child: child is not node)
    if any(child is node for _, child in children):  # Only a leaf is its own child.
        yield "/".join(path), ".".join(classes)
        return
    if type(node) not in (tuple, list, dict):
        classes = (*classes, type(node).__name__)
    for keys, child in children:
        if isinstance(keys[0], jax.tree_util.SequenceKey):
            yield from _leaves(child, path, classes)
        else:
            yield from _leaves(child, (*path, jax.tree_util.keystr(keys, simple=True)), classes)
