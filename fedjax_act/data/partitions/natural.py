"""The split that the data brings with it."""

import numpy as np
import numpy.typing as npt

from fedjax_act.data.clients import Clients
from fedjax_act.errors import InputError, check_whole


def natural_split(owners: npt.ArrayLike, *, clients: int | None = None) -> Clients:
    """Splits samples by the client that each one already belongs to. Call it outside `jit`.

    Args:
        owners: Each sample's client as a number or text, [samples], such as a `Dataset`'s
            `train["client"]`. Each distinct value becomes a client, in sorted order.
        clients: If given, the number of clients. `owners` must then hold their numbers, from 0 to
            `clients - 1`, and a client whose number does not occur is empty.

    Returns:
        `Clients` that hold row numbers of `owners`, in rising order.

    Raises:
        InputError: If `owners` is empty, is not one-dimensional, or does not fit `clients`.

    Example:
        >>> fa.natural_split(["bo", "al", "bo"]).sizes.tolist()
        [1, 2]
        >>> fa.natural_split([0, 2, 2], clients=4).sizes.tolist()
        [1, 0, 2, 0]
    """
    owners = np.asarray(owners)
    if owners.ndim != 1 or not owners.size:
        raise InputError(f"owners must name a client for each sample, not shape {owners.shape}.")
    if clients is None:
        owners = np.unique(owners, return_inverse=True)[1]
    elif (
        owners.dtype.kind not in "iu"
        or owners.min() < 0
        or owners.max() >= check_whole("clients", clients)
    ):
        raise InputError(f"With clients={clients}, owners must be from 0 to {clients - 1}.")
    sizes = np.bincount(owners, minlength=clients or 0)
    return Clients.from_indices(np.split(np.argsort(owners, kind="stable"), sizes.cumsum()[:-1]))
