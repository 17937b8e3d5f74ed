"""Checks that each workload's model in PyTorch computes what ours does, from the same weights.

    python experiments/benchmarks/twins.py

The models run in training mode, so that batch statistics count, unless they have dropout.
"""

import argparse
import sys
import tempfile
from dataclasses import replace

import images
import jax
import numpy as np
import ours
import torch
from pytorch_client import Client
from workload import WORKLOADS, TorchSettings, Workload, load_federation

TOLERANCE = 1e-3  # of the logits' spread


def logit_gap(workload: Workload, path: str) -> float:
    side = ours.Side(replace(workload, norm=None) if workload.norm == "pn" else workload)
    side.start()
    side.save_federation(path)
    client = Client(workload, load_federation(path), TorchSettings())
    train = not any(isinstance(layer, torch.nn.Dropout) for layer in client.model.modules())
    batch = client.test_images[:8]
    theirs = client.model.train(train)(client.standardize(batch)).detach().numpy()
    model = side.experiment.model(side.inputs.hyperparameters)
    logits = jax.jit(lambda variables, x: model.apply(variables, x, train=train, mutable=True)[0])
    gaps = np.asarray(logits(side.state.variables, batch.numpy())) - theirs
    return float(np.abs(gaps).max() / theirs.std(axis=0).mean())


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    flags = parser.parse_args(namespace=argparse.Namespace(small=True, data_dir=None))
    gaps = {}
    with tempfile.TemporaryDirectory() as scratch:
        source = images.Images(flags, scratch)
        for name in flags.workloads:
            gaps[name] = logit_gap(source.given_to(WORKLOADS[name]), f"{scratch}/{name}.joblib")
            print(f"{name}: the logits differ by {gaps[name]:.1e} of their spread", flush=True)
    if wrong := [name for name, gap in gaps.items() if not gap < TOLERANCE]:
        sys.exit(f"These models differ by more than rounding explains: {', '.join(wrong)}.")


if __name__ == "__main__":
    main()
