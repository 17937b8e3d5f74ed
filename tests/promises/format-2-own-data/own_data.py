"""The data and the model of this folder's sweep."""

import flax.linen as nn
import numpy as np


class Softmax(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.softmax(nn.Dense(2)(x.reshape(len(x), -1)))


def write():
    rows = np.arange(60)
    values = np.sin(np.arange(60 * 25) ** 2.0).round(2).reshape(60, 5, 5)
    np.savez("images.npz", x=np.uint8(100 + 100 * values), y=rows % 2)
    labels = np.where(rows == 7, "ill.", np.where(rows % 2, "ill", "well"))
    np.savez("clinics.npz", x=values[:, 0, :3], y=labels, client_id=rows // 6)
