"""A checkpoint's `contents.json`: each array's name and checksum, and the options that made it."""

import hashlib
import json
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

from fedjax_act.trees import PyTree, leaf_paths

CONTENTS = "contents.json"


def leaf_names(tree: PyTree) -> list[str]:
    """Names such as "mu/head/bias", which say nothing of a state's place in a chain.

    Where two are the same, their classes tell them apart, and only then their order.
    """
    found = list(_leaves(tree, (), ()))
    taken, names = Counter(name for name, _ in found), []
    counts: Counter[str] = Counter()
    for name, classes in found:
        name = name if taken[name] == 1 else f"{classes}:{name}"
        counts[name] += 1
        names.append(name if counts[name] == 1 else f"{name}#{counts[name]}")
    return names


def checksums(stored: PyTree) -> dict[str, str]:
    """Of each array's type, shape and bytes, by its place in the checkpoint."""

    def checksum(leaf: Any) -> str:
        array = np.asarray(leaf)
        digest = hashlib.sha256(f"{array.dtype}{array.shape}".encode())
        digest.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
        return digest.hexdigest()[:16]

    leaves = zip(leaf_paths(stored), jax.tree.leaves(stored), strict=True)
    return {"/".join(path): checksum(leaf) for path, leaf in leaves}


def encode(contents: dict[str, Any]) -> bytes:
    return json.dumps({**contents, "checksum": own_checksum(contents)}).encode()


def read_contents(checkpoint: Path) -> dict[str, Any] | None:
    """None for format 1. Raises `ValueError` for a file that has changed."""
    if not (checkpoint / CONTENTS).exists():
        return None
    contents = json.loads((checkpoint / CONTENTS).read_bytes())
    if not isinstance(contents, dict) or contents.pop("checksum", 0) != own_checksum(contents):
        raise ValueError(f"{CONTENTS} does not match its checksum")
    return contents


def own_checksum(contents: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(contents, sort_keys=True).encode()).hexdigest()[:16]


def _leaves(
    node: PyTree, path: tuple[str, ...], classes: tuple[str, ...]
) -> Iterator[tuple[str, str]]:
    children, _ = jax.tree.flatten_with_path(node, lambda child: child is not node)
    if children and not children[0][0]:
        yield "/".join(path), ".".join(classes)
        return
    own = () if type(node) in (tuple, list, dict) else (type(node).__name__,)
    for (key, *_), child in children:
        step = () if isinstance(key, jax.tree_util.SequenceKey) else (_word(key),)
        yield from _leaves(child, path + step, classes + own)


def _word(key: Any) -> str:
    return jax.tree_util.keystr((key,), simple=True)
