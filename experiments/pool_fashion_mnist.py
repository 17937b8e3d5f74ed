"""Writes all 70,000 images of Fashion-MNIST as one set, which is how PFLlib divides them."""

import argparse

import numpy as np

import fedjax_act as fa

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--data-dir", help="holds the four IDX files; default: download")
data = fa.load_dataset("fashion_mnist", data_dir=parser.parse_args().data_dir)
x, y = (np.concatenate([data.train[part], data.test[part]]) for part in "xy")
np.savez("fashion-pooled.npz", x=x, y=y, class_names=np.array(data.class_names))
