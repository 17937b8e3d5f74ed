"""How far `--model=bert` is from the same encoder in `transformers`, on a few texts.

    python experiments/benchmarks/encoders.py --out DIR

The figures go to encoders.json in that folder. It needs torch and transformers, and the network.
"""

import argparse
import csv
import tempfile
from functools import partial
from pathlib import Path

import jax
import numpy as np
import torch
import transformers
from saved import Saved, code_checksum

from fedjax_act.config.config import Config
from fedjax_act.config.parts.data import load_data
from fedjax_act.training.experiment import build_experiment
from fedjax_act.training.first_weights import whole_model

_REPOSITORIES = (
    "sentence-transformers/all-MiniLM-L6-v2",
    "google-bert/bert-base-cased",
    "FacebookAI/roberta-base",
)
_TEXTS = [
    "My card has not arrived.",
    "Why was I charged 1.50 € twice at the café in Zürich, and when do I get it back?",
    "PIN blocked",
    "I sent money to a friend last week. It left my account, but she says that it never came!",
]


def our_states(repository: str) -> tuple[np.ndarray, np.ndarray]:
    """Returns the tokens and their last states, from the model that a run builds."""
    with tempfile.TemporaryDirectory() as scratch:
        with (path := Path(scratch, "texts.csv")).open("w", newline="", encoding="utf-8") as file:
            rows = [(t, n % 2, split) for split in ("train", "test") for n, t in enumerate(_TEXTS)]
            csv.writer(file).writerows([("text", "label", "split"), *rows])
        options = {"dataset": str(path), "init": f"hf:{repository}", "algorithm": "centralized"}
        config = Config(**options, clients=1, participation=1)
        experiment = build_experiment(config, load_data(config), chosen=options)
    network = experiment.parts.network(experiment.inputs.hyperparameters)
    variables = whole_model(
        network, jax.random.key(0), experiment.parts.form, experiment.start.weights
    )
    tokens = experiment.dataset.test["x"]
    _, sown = jax.jit(partial(network.apply, mutable="intermediates"))(variables, tokens)
    return tokens, np.asarray(sown["intermediates"]["states"][0])


def compare(repository: str) -> dict[str, float]:
    """Returns the largest differences, with `transformers` in float32 and in float64."""
    tokens, ours = our_states(repository)
    tokenizer = transformers.AutoTokenizer.from_pretrained(repository)
    batch = tokenizer(_TEXTS, padding=True, return_tensors="pt")
    is_real = batch["attention_mask"].numpy() == 1
    np.testing.assert_array_equal(tokens, np.where(is_real, batch["input_ids"], -1))
    model = transformers.AutoModel.from_pretrained(repository, dtype=torch.float32).eval()
    with torch.no_grad():
        single = model(**batch).last_hidden_state.numpy()
        double = model.double()(**batch).last_hidden_state.numpy()
    pairs = {"ours": (ours, single), "ours_64": (ours, double), "theirs_64": (single, double)}
    return {name: float(np.abs(a - b)[is_real].max()) for name, (a, b) in pairs.items()}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--out", type=Path, required=True, help="the folder for encoders.json")
    path = parser.parse_args().out / "encoders.json"
    saved = Saved(path, transformers=transformers.__version__, code=code_checksum())
    for repository in _REPOSITORIES:
        print(repository, saved.get(repository, partial(compare, repository)))


if __name__ == "__main__":
    main()
