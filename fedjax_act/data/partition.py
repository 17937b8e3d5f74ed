"""Dividing a labelled data set among clients."""

import math

import jax
import numpy as np
import numpy.typing as npt

from fedjax_act.data.clients import Clients
from fedjax_act.errors import InputError, check_whole


def dirichlet_split(
    key: jax.Array, labels: npt.ArrayLike, *, clients: int, alpha: float, min_size: int = 1
) -> Clients:
    """Clients of equal size, give or take one, whose class shares follow Dir(`alpha`).

    Clients take their samples in turn, and every sample is used once. Runs on the host,
    so call it outside `jit`.
    """
    labels = np.asarray(labels)
    if labels.ndim != 1:
        raise InputError(f"labels must hold one class for each sample, not shape {labels.shape}.")
    if not 0 < alpha < math.inf:
        raise InputError(f"alpha must be a finite number above 0, not {alpha!r}.")
    if check_whole("clients", clients) * check_whole("min_size", min_size) > len(labels):
        raise InputError(
            f"{len(labels)} samples cannot give {clients} clients at least {min_size} each. "
            f"Use at most {len(labels) // min_size} clients."
        )
    # RandomState's stream is frozen, so a seed gives the same split under every NumPy.
    random = np.random.RandomState(np.asarray(jax.random.key_data(key)))
    pools = [random.permutation(np.flatnonzero(labels == label)) for label in np.unique(labels)]
    left = np.array([len(pool) for pool in pools])
    holdings = []
    for client in range(clients):
        size = len(labels) // clients + (client < len(labels) % clients)
        counts = _draw_counts(random, alpha, size, left)
        left -= counts
        holdings.append(
            np.concatenate([pools[c][left[c] : left[c] + counts[c]] for c in counts.nonzero()[0]])
        )
    return Clients.from_indices(holdings)


def class_counts(clients: Clients, labels: np.ndarray, classes: int) -> np.ndarray:
    """Samples by [client, class]."""
    rows = zip(np.asarray(clients.indices), np.asarray(clients.sizes), strict=True)
    return np.stack([np.bincount(labels[row[:size]], minlength=classes) for row, size in rows])


def _draw_counts(
    random: np.random.RandomState, alpha: float, size: int, left: np.ndarray
) -> np.ndarray:
    """One client's samples by class, given how many of each are `left`."""
    counts = np.zeros_like(left)
    classes = np.arange(len(left))
    while short := size - counts.sum():
        wanted = random.multinomial(short, _dirichlet(random, alpha, len(classes)))
        counts[classes] = np.minimum(counts[classes] + wanted, left[classes])
        # Each redraw leaves out the exhausted classes, so there are at most as many as classes.
        classes = np.flatnonzero(counts < left)
    return counts


def _dirichlet(random: np.random.RandomState, alpha: float, classes: int) -> np.ndarray:
    # Gamma(a) is Gamma(a + 1) * U^(1/a). Without logarithms, a small alpha underflows to 0/0.
    log_uniform = -random.standard_exponential(classes)
    with np.errstate(over="ignore"):
        log_power = (log_uniform - log_uniform.max()) / alpha
    log_gamma = np.log(random.standard_gamma(alpha + 1, classes)) + log_power
    shares = np.exp(log_gamma - log_gamma.max())
    return shares / shares.sum()
