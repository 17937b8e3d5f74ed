"""The weights that `--init` names: another run's, a `.safetensors` file's, or a hub model's."""

import json
import math
import re
from dataclasses import dataclass
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
from flax.traverse_util import flatten_dict, unflatten_dict

from fedjax_act.data.sources.labels import some
from fedjax_act.errors import InputError
from fedjax_act.federated.loss import Variables
from fedjax_act.storage import checkpoints, run_folder
from fedjax_act.storage.contents import checksums, own_checksum

HUB, WEIGHTS = "hf:", "model.safetensors"
_FROM_TORCH = {"running_mean": "batch_stats/{}/mean", "running_var": "batch_stats/{}/var"}
_TORCH_HEADS = ("fc", "classifier")


@dataclass(frozen=True)
class Weights:
    arrays: dict[str, np.ndarray]  # by names such as "params/head/kernel"
    class_names: list[str] | None = None
    from_torch: bool = False

    @cached_property
    def checksum(self) -> str:
        return own_checksum(checksums(self.arrays))


def read_weights(source: str) -> Weights:
    path = (
        _download(source.removeprefix(HUB)) if source.startswith(HUB) else Path(source).expanduser()
    )
    if (path / run_folder.CHECKPOINTS).is_dir() and (newest := checkpoints.newest(path)):
        names = (run_folder.read_summary(path) or {}).get("class_names")
        return Weights(by_name(checkpoints.read(newest)["variables"]), names)
    path = path / WEIGHTS if path.is_dir() else path
    if not path.is_file():
        raise InputError(f"there is no run with a checkpoint, and no file {path}.")
    try:
        with safetensors.safe_open(path, "np") as file:
            arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            names = json.loads((file.metadata() or {}).get("class_names", "null"))
    except (safetensors.SafetensorError, ValueError, TypeError, AttributeError) as error:
        raise InputError(
            f"it is damaged, or not in the safetensors format ({error}). A pickle, such as a .pt "
            "file, is never loaded."
        ) from None
    if any(name.endswith(".weight") for name in arrays):
        return Weights(_from_torch(arrays), names, from_torch=True)
    return Weights(arrays, names)


def by_name(variables: Variables) -> dict[str, Any]:
    return {"/".join(map(str, path)): leaf for path, leaf in flatten_dict(dict(variables)).items()}


def fit_weights(
    weights: Weights, shapes: Variables, head: tuple[str, ...], class_names: tuple[str, ...]
) -> tuple[Variables, str | None]:
    """The weights in the model's layout, and why its `head` is not among them, if it is not."""
    given = {_plain(name): (name, array) for name, array in weights.arrays.items()}
    found, lacking, misshapen = {}, [], []
    leaves: dict[Any, Any] = flatten_dict(dict(shapes))
    for path, wanted in leaves.items():
        aliases = [(path[0], alias, path[-1]) for alias in _TORCH_HEADS if path[1:-1] == head]
        names = [_plain("/".join(each)) for each in (path, path[1:], *aliases)]
        if (name := next((name for name in names if name in given), None)) is None:
            lacking.append("/".join(path))
            continue
        found[path] = array = given.pop(name)[1].astype(wanted.dtype, copy=False)
        other_classes = path[1:-1] == head and array.shape[:-1] == wanted.shape[:-1]
        if array.shape != wanted.shape and not other_classes:
            misshapen.append(f"{'/'.join(path)} is {array.shape}, and the model's {wanted.shape}")
        elif not np.isfinite(array).all():
            misshapen.append(f"{'/'.join(path)} is not finite")
    problems = [f"it lacks {some(lacking)}"] * bool(lacking) + misshapen[:3]
    problems += [f"the model has no {some(name for name, _ in given.values())}"] * bool(given)
    if problems:
        raise InputError(
            f"{'; '.join(problems)}. Give the --model, --width and --norm that it has."
        )
    if weights.from_torch:
        _check_no_flattening(found)
    own = [path for path in found if path[1:-1] == head]
    counts = {found[path].shape[-1] for path in own if found[path].ndim} - {len(class_names)}
    if counts or weights.class_names not in (None, list(class_names)):
        classes = f"{counts.pop():,} classes" if counts else some(weights.class_names or ())
        note = f"its head is for {classes}, so {'/'.join(head)} starts afresh."
        return unflatten_dict({path: found[path] for path in found if path not in own}), note
    return unflatten_dict(found), None


def _plain(name: str) -> str:
    return re.sub(r"[._]", "/", name)


def _from_torch(arrays: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """PyTorch puts a layer's outputs first, and its inputs second."""
    converted = {}
    for name, array in arrays.items():
        layer, _, kind = name.removeprefix("module.").rpartition(".")
        if kind == "weight" and array.ndim > 1:
            converted[f"params/{layer}/kernel"] = array.transpose(*range(2, array.ndim), 1, 0)
        elif kind != "num_batches_tracked":
            own = f"params/{{}}/{'scale' if kind == 'weight' else kind}"
            converted[_FROM_TORCH.get(kind, own).format(layer).replace("//", "/")] = array
    return converted


def _check_no_flattening(found: dict[tuple[str, ...], np.ndarray]) -> None:
    """The shapes would fit, but PyTorch flattens by channel and Flax by pixel."""
    kernels = {path: array for path, array in found.items() if path[-1] == "kernel"}
    widths = {array.shape[-1] for array in kernels.values()}
    filters = [array.shape[-1] for array in kernels.values() if array.ndim > 2]
    for path, array in kernels.items():
        inputs = math.prod(array.shape[:-1])
        if array.ndim == 2 and inputs not in widths and any(inputs % each == 0 for each in filters):
            raise InputError(
                f"{'/'.join(path[1:-1])} reads flattened maps, which PyTorch orders by channel and "
                "Flax by pixel. Reorder its inputs, and save the weights under Flax's names."
            )


def _download(repository: str) -> Path:
    if not find_spec("huggingface_hub"):
        raise InputError('it needs the hub\'s client: pip install ".[hub]"')
    from huggingface_hub import hf_hub_download  # Slow to import.

    name, _, revision = repository.partition("@")
    try:
        return Path(hf_hub_download(name, WEIGHTS, revision=revision or None))
    except Exception as error:  # Its client, and the libraries below it, raise many kinds.
        cause = str(error).strip().partition("\n")[0]
        raise InputError(
            f"could not get its {WEIGHTS} ({cause}). Check the name, or download that file and "
            "give its path."
        ) from None
