"""Made-up texts, and a tiny encoder in the files of a Hugging Face repository."""

import json

import numpy as np
import safetensors.numpy
import tokenizers

from tests.data.files import write_csv

TOPICS = {"pets": ["cat", "dog", "fish"], "food": ["rice", "soup", "bread"]}
FILLERS = ["the", "a", "my", "good"]
WIDTH, HIDDEN, POSITIONS, HEADS = 8, 12, 16, 2


def write_texts(path, count=120):
    """Each text has one word of its topic among a few fillers."""
    random = np.random.default_rng(0)
    labels = random.choice(list(TOPICS), count)
    texts = [
        " ".join([*random.choice(FILLERS, random.integers(4)), random.choice(TOPICS[label])])
        for label in labels
    ]
    clients = [f"writer {row % 4}" for row in range(count)]
    splits = ["test" if row % 5 == 0 else "train" for row in range(count)]
    return write_csv(path, text=texts, label=labels, client=clients, split=splits)


def write_encoder(folder, kind="bert", seed=0):
    """Returns the arrays, under the names and in the layout of `transformers`."""
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", *FILLERS, *np.ravel(list(TOPICS.values()))]
    vocabulary = {str(word): number for number, word in enumerate(words)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "[UNK]"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.post_processor = tokenizers.processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    tables = {"word": len(words), "position": POSITIONS, "token_type": 2}
    shapes = {f"embeddings.{name}_embeddings": (rows, WIDTH) for name, rows in tables.items()}
    shapes |= {"embeddings.LayerNorm": (WIDTH,), "pooler.dense": (WIDTH, WIDTH)}
    for layer in ("encoder.layer.0", "encoder.layer.1"):
        for name in ("self.query", "self.key", "self.value", "output.dense"):
            shapes[f"{layer}.attention.{name}"] = WIDTH, WIDTH
        shapes[f"{layer}.intermediate.dense"] = HIDDEN, WIDTH
        shapes[f"{layer}.output.dense"] = WIDTH, HIDDEN
        for name in ("attention.output", "output"):
            shapes[f"{layer}.{name}.LayerNorm"] = (WIDTH,)
    random, arrays = np.random.default_rng(seed), {}
    for name, shape in shapes.items():
        arrays[f"{name}.weight"] = random.normal(len(shape) == 1, 0.3, shape).astype(np.float32)
        if not name.endswith("_embeddings"):
            arrays[f"{name}.bias"] = random.normal(0, 0.1, shape[0]).astype(np.float32)
    config = {
        "model_type": kind,
        "hidden_size": WIDTH,
        "num_hidden_layers": 2,
        "num_attention_heads": HEADS,
        "intermediate_size": HIDDEN,
        "vocab_size": len(words),
        "max_position_embeddings": POSITIONS,
        "type_vocab_size": 2,
        "layer_norm_eps": 1e-5,
        "hidden_act": "gelu",
        "pad_token_id": 1,
    }
    folder.mkdir(exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "config.json").write_text(json.dumps(config))
    prefix = "" if kind == "bert" else f"{kind}."
    stored = {prefix + name: array for name, array in arrays.items()}
    safetensors.numpy.save_file(stored, folder / "model.safetensors")
    return arrays
