"""The median on sorted MNIST, as in mimic_on_mnist.py, but as a plain loop in PyTorch.

    pip install -e ".[bench]"
    python experiments/robustness/mimic_in_torch.py [--data-dir DIR]

It shares no training code with the package, and copies the clients that the published runs copied.
"""

import argparse
import json
from pathlib import Path

import numpy as np
import torch
from mimic_on_mnist import ATTACKERS, HONEST, OUT, PUBLISHED_TARGETS, TESTED_ROUNDS
from torch import nn

import fedjax_act as fa
from fedjax_act.storage.run_folder import write_json


def network() -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(1, 32, 3),
        nn.ReLU(),
        nn.Conv2d(32, 64, 3),
        nn.MaxPool2d(2),
        nn.Dropout2d(0.25),
        nn.Flatten(),
        nn.Linear(9216, 128),
        nn.ReLU(),
        nn.Dropout(0.5),
        nn.Linear(128, 10),
    )


def tensors(images: np.ndarray, labels: np.ndarray) -> tuple[torch.Tensor, torch.Tensor]:
    pixels = torch.tensor(images).permute(0, 3, 1, 2) / 255
    return (pixels - 0.1307) / 0.3081, torch.tensor(labels).long()


def train(data: fa.Dataset, seed: int) -> list[float]:
    """The test accuracy, in per cent, at each of the tested rounds."""
    (x, y), (test_x, test_y) = (
        tensors(np.asarray(split["x"]), np.asarray(split["y"])) for split in (data.train, data.test)
    )
    torch.manual_seed(seed)
    random, model = np.random.default_rng(seed), network()
    weights = list(model.parameters())
    sizes = [each.numel() for each in weights]
    pieces = np.array_split(np.argsort(y.numpy(), kind="stable"), HONEST)
    uploads, accuracies = torch.empty(HONEST + ATTACKERS, sum(sizes)), []
    for round in range(1, TESTED_ROUNDS[-1] + 1):
        model.train()
        for client, piece in enumerate(pieces):
            batch = random.choice(piece, 32, replace=False)
            loss = nn.functional.cross_entropy(model(x[batch]), y[batch])
            uploads[client] = torch.cat([g.flatten() for g in torch.autograd.grad(loss, weights)])
        uploads[HONEST:] = uploads[PUBLISHED_TARGETS[seed]]
        median = torch.tensor(np.sort(uploads.numpy(), axis=0)[len(uploads) // 2])
        with torch.no_grad():
            for weight, gradient in zip(weights, median.split(sizes), strict=True):
                weight -= 0.01 * gradient.view(weight.shape)
            if round in TESTED_ROUNDS:
                model.eval()
                guesses = torch.cat([model(part).argmax(1) for part in test_x.split(200)])
                accuracies.append(100 * float((guesses == test_y).float().mean()))
    return accuracies


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--data-dir", help="MNIST's files. Left out: download.")
    parser.add_argument("--out", type=Path, default=OUT.with_name("mimic-in-torch.json"))
    flags = parser.parse_args()
    data = fa.load_dataset("mnist", data_dir=flags.data_dir)
    runs = json.loads(flags.out.read_bytes()) if flags.out.exists() else []
    for seed in range(len(runs), len(PUBLISHED_TARGETS)):
        accuracies = [round(each, 2) for each in train(data, seed)]
        run = {"setting": "sorted", "seed": seed, "accuracies": accuracies}
        print(run, flush=True)
        write_json(flags.out, runs := [*runs, run | {"torch": torch.__version__}], indent=1)


if __name__ == "__main__":
    main()
