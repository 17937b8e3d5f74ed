"""Write parts of CIFAR-10 for the studies of PN. Those named heldout hold no test image."""

import argparse

import numpy as np

import fedjax_act as fa

HELD_OUT = 5000
FEW = 4000  # training images, which a network overfits within minutes

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--data-dir", help="holds cifar-10-batches-bin; default: download")
cifar = fa.load_dataset("cifar10", data_dir=parser.parse_args().data_dir)
held_out = {part: rows[-HELD_OUT:] for part, rows in cifar.train.items()}
for name, count, test in (
    ("heldout.npz", 45_000, held_out),
    ("heldout-small.npz", 9000, held_out),
    ("heldout-few.npz", FEW, held_out),
    ("few.npz", FEW, cifar.test),
):
    np.savez(
        name,
        **{f"{part}_train": rows[:count] for part, rows in cifar.train.items()},
        **{f"{part}_test": rows for part, rows in test.items()},
    )
