"""A BERT or RoBERTa repository's config and weights, as the options and arrays of `bert`."""

import json
import re
from pathlib import Path
from typing import Any

import numpy as np

from fedjax_act.data.hub import locate
from fedjax_act.errors import InputError

HUB_CONFIG = "config.json"
ENCODERS = ("bert", "roberta")
_ACTIVATIONS = {
    "gelu": {"act": "gelu", "gelu": "erf"},
    "gelu_new": {"act": "gelu", "gelu": "tanh"},
    "relu": {"act": "relu"},
}
_ARGUMENTS = {
    "depth": "num_hidden_layers",
    "heads": "num_attention_heads",
    "hidden": "intermediate_size",
    "embeddings": "vocab_size",
    "positions": "max_position_embeddings",
    "segments": "type_vocab_size",
    "epsilon": "layer_norm_eps",
    "dropout": "hidden_dropout_prob",
    "attention_dropout": "attention_probs_dropout_prob",
}
_TABLES = {"word": "embedding", "position": "positions", "token_type": "segments"}
_LAYERS = {
    "attention.self.query": "query",
    "attention.self.key": "key",
    "attention.self.value": "value",
    "attention.output.dense": "attended",
    "attention.output.LayerNorm": "attention_norm",
    "intermediate.dense": "hidden",
    "output.dense": "output",
    "output.LayerNorm": "output_norm",
}


def read_hub_config(folder: Path) -> dict[str, Any]:
    """Returns the folder's `config.json`, or an empty dict if it has none."""
    path = folder / HUB_CONFIG
    return json.loads(path.read_bytes()) if path.is_file() else {}


def check_architecture(source: str) -> None:
    """Refuses a repository of another architecture, before its weights are downloaded."""
    path = locate(source, [HUB_CONFIG])
    kind = read_hub_config(path.parent if path.is_file() else path).get("model_type")
    if kind not in (None, *ENCODERS):
        raise InputError(
            f"its architecture is {kind}, and --model=bert builds only {' and '.join(ENCODERS)}."
        )


def bert_options(described: dict[str, Any]) -> dict[str, Any]:
    """Returns the options that build the encoder which a `config.json` describes."""
    for key, usual in (("is_decoder", False), ("position_embedding_type", "absolute")):
        if described.get(key, usual) != usual:
            raise InputError(f"its {key} is {described[key]}, and --model=bert has only {usual}.")
    act = described.get("hidden_act", "gelu")
    if act not in _ACTIVATIONS:
        raise InputError(f"its activation is {act}, which is none of {', '.join(_ACTIVATIONS)}.")
    if lacking := sorted({"hidden_size", "num_attention_heads"} - described.keys()):
        raise InputError(f"its {HUB_CONFIG} lacks {' and '.join(lacking)}.")
    arguments = {ours: described[own] for ours, own in _ARGUMENTS.items() if own in described}
    if described["model_type"] == "roberta":
        arguments["first_position"] = described.get("pad_token_id", 1) + 1
    options = {"model": "bert", "width": described["hidden_size"], "model_args": arguments}
    return options | _ACTIVATIONS[act]


def bert_arrays(arrays: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Returns the encoder's arrays under our names. Its pooler and any head are left out."""
    renamed = {}
    for name, array in arrays.items():
        layer, _, kind = re.sub(r"^(bert|roberta)\.", "", name).rpartition(".")
        if table := re.fullmatch(r"embeddings\.(word|position|token_type)_embeddings", layer):
            renamed[f"params/{_TABLES[table[1]]}/embedding"] = array
            continue
        if layer == "embeddings.LayerNorm":
            ours = "embedding_norm"
        elif inner := re.fullmatch(r"encoder\.layer\.(\d+)\.(.+)", layer):
            ours = f"layer{inner[1]}_{_LAYERS.get(inner[2], inner[2])}"
        else:
            continue
        if kind in ("bias", "beta"):
            renamed[f"params/{ours}/bias"] = array
        else:
            renamed[f"params/{ours}/{'kernel' if array.ndim > 1 else 'scale'}"] = array.T
    return renamed
