"""The weights that `--init` names: another run's, a `.safetensors` file's, or a hub model's."""

import json
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
from flax.traverse_util import flatten_dict

from fedjax_act.config.config import OPTION_CHECKS, Config
from fedjax_act.config.options import flag_of
from fedjax_act.config.presets import INIT_OPTIONS
from fedjax_act.config.settle import resolve
from fedjax_act.config.user_code import UserCode
from fedjax_act.data.hub import locate
from fedjax_act.errors import InputError
from fedjax_act.federated.loss import Variables
from fedjax_act.nn.models.registry import MODELS
from fedjax_act.storage import checkpoints, run_folder
from fedjax_act.storage.bert_weights import (
    ENCODERS,
    HUB_CONFIG,
    bert_arrays,
    bert_options,
    read_hub_config,
)
from fedjax_act.storage.contents import checksums, own_checksum
from fedjax_act.storage.saved_config import read_config

WEIGHTS = "model.safetensors"
_PREPROCESSOR_CONFIG = "preprocessor_config.json"
_FROM_TORCH = {
    "weight": ("params", "scale"),
    "running_mean": ("batch_stats", "mean"),
    "running_var": ("batch_stats", "var"),
}
_SCALING_OPTIONS = ("standardize", "input_mean", "input_deviation")


@dataclass(frozen=True)
class Weights:
    arrays: dict[str, np.ndarray]  # by names such as "params/head/kernel"
    class_names: list[str] | None = None
    from_torch: bool = False
    has_head: bool = True
    options: dict[str, Any] = field(default_factory=dict)  # those that their source records

    @cached_property
    def checksum(self) -> str:
        return own_checksum(checksums(self.arrays))


def read_weights(source: str, code: UserCode) -> Weights:
    """Reads each source once for a command."""
    return code.remembered(_read, source)


def by_name(variables: Variables) -> dict[str, Any]:
    return {"/".join(map(str, path)): leaf for path, leaf in flatten_dict(dict(variables)).items()}


def network_options(config: Config) -> dict[str, Any]:
    """Returns the options that decide which function a run's weights compute, but for scaling."""
    options = {n: getattr(config, n) for n in INIT_OPTIONS if n not in _SCALING_OPTIONS}
    matters = {
        "gelu": config.act == "gelu",
        "resnet_act": config.model.startswith("resnet") and config.act != "relu",
        "gn_groups": config.norm in ("gn", "gn_ws"),
        "pn_form": config.uses_pn,
    }
    return {n: value for n, value in options.items() if value is not None and matters.get(n, True)}


def _read(source: str, code: UserCode) -> Weights:
    path = locate(source, [WEIGHTS, HUB_CONFIG, _PREPROCESSOR_CONFIG])
    if checkpoints.newest(path):
        return _from_run(path)
    return _from_file(path / WEIGHTS if path.is_dir() else path)


def _from_run(folder: Path) -> Weights:
    saved = read_config(folder)
    if saved.config.has_frozen_base:
        raise InputError(
            "it keeps only its adapters and its head. Merge them with `fedjax-act export`, and "
            "give the folder that that writes."
        )
    about = saved.about or run_folder.read_summary(folder) or {}
    options = network_options(resolve(saved.config)) | _scaling(about.get("input") or {})
    _, variables = checkpoints.read_model(folder)
    return Weights(by_name(variables), about.get("class_names"), options=_checked(options))


def _from_file(path: Path) -> Weights:
    if not path.is_file():
        raise InputError(f"there is no run with a checkpoint, and no file {path}.")
    try:
        with safetensors.safe_open(path, "np") as file:
            arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            metadata = file.metadata() or {}
        names = json.loads(metadata.get("class_names", "null"))
    except (safetensors.SafetensorError, ValueError, TypeError, AttributeError) as error:
        raise InputError(
            f"it is damaged, or not in the safetensors format ({error}). A pickle, such as a .pt "
            "file, is never loaded."
        ) from None
    is_exported = {"class_names", "input"} <= metadata.keys()
    if (
        not is_exported
        and (described := read_hub_config(path.parent)).get("model_type") in ENCODERS
    ):
        return Weights(
            bert_arrays(arrays), has_head=False, options=_checked(bert_options(described))
        )
    options = _exported(metadata) if is_exported else _beside(path)
    if any(name.endswith(".weight") for name in arrays):
        return Weights(_from_torch(arrays), names, from_torch=True, options=_checked(options))
    return Weights(arrays, names, options=_checked(options))


def _exported(metadata: dict[str, str]) -> dict[str, Any]:
    """Returns the options that `export` has written into the file."""
    options = {name: json.loads(metadata[name]) for name in INIT_OPTIONS if name in metadata}
    return options | _scaling(json.loads(metadata["input"]))


def _beside(weights: Path) -> dict[str, Any]:
    """Returns what a hub repository's own files record, as timm and transformers write them."""
    timm = read_hub_config(weights.parent)
    preprocessor = _json_if_any(weights.with_name(_PREPROCESSOR_CONFIG))
    options = {"model": timm["architecture"]} if timm.get("architecture") in MODELS else {}
    pretrained = timm.get("pretrained_cfg", timm)
    if "mean" in pretrained:
        return options | _scaling({"mean": pretrained["mean"], "deviation": pretrained["std"]})
    if not preprocessor.get("do_normalize", True):
        return options | {"standardize": False}
    mean, deviation = preprocessor.get("image_mean"), preprocessor.get("image_std")
    return options | _scaling({"mean": mean, "deviation": deviation})


def _json_if_any(path: Path) -> dict[str, Any]:
    return json.loads(path.read_bytes()) if path.is_file() else {}


def _scaling(sample: dict[str, Any]) -> dict[str, Any]:
    mean, deviation = sample.get("mean"), sample.get("deviation")
    if mean is None or deviation is None:
        return {}
    if not np.any(mean) and np.all(np.equal(deviation, 1)):
        return {"standardize": False}
    return {"standardize": True, "input_mean": mean, "input_deviation": deviation}


def _checked(options: dict[str, Any]) -> dict[str, Any]:
    return {name: OPTION_CHECKS[name](flag_of(name), value) for name, value in options.items()}


def _from_torch(arrays: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Gives the arrays Flax's names and axes. PyTorch puts outputs first, and inputs second."""
    converted = {}
    for name, array in arrays.items():
        layer, _, kind = name.removeprefix("module.").rpartition(".")
        if kind == "weight" and array.ndim > 1:
            converted[f"params/{layer}/kernel"] = array.transpose(*range(2, array.ndim), 1, 0)
        elif kind != "num_batches_tracked":
            collection, leaf = _FROM_TORCH.get(kind, ("params", kind))
            converted[f"{collection}/{layer}/{leaf}".replace("//", "/")] = array
    return converted
