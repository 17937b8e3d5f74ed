"""How long a job takes: one client's download, training and upload."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import jax
import numpy as np
import numpy.typing as npt
from jax.typing import ArrayLike

from fedjax_act.errors import InputError, check_number, check_whole
from fedjax_act.keys import Purpose
from fedjax_act.trees import take_rows

_BYTES_A_MEGABIT = 125_000
_MEDIAN_SPEEDS = np.array([100.0, 20.0, 5.0])  # as `Speeds.of` takes them


@dataclass(frozen=True, kw_only=True)
class Job:
    """One client's work on one model, as a timing function sees it. Each value is a JAX scalar.

    Attributes:
        client: The client's id.
        samples: The samples that it trains on over all epochs, times `Rule.relative_work`.
        bytes_down: The size of its download.
        bytes_up: The size of its upload, after compression.
        round: The number of rounds done when the job starts.
        clock: The simulated seconds at which it starts.
        key: A random key that is new for each job.
        client_key: A random key that is the same for all of this client's jobs, under any method.
    """

    client: jax.Array
    samples: jax.Array
    bytes_down: jax.Array
    bytes_up: jax.Array
    round: jax.Array
    clock: jax.Array
    key: jax.Array
    client_key: jax.Array


class JobTime(NamedTuple):
    """The seconds that a job takes. A timing function may also return the training's alone.

    Attributes:
        download: Until the client has the model.
        training: For all of its steps. Only this part shrinks when a late client stops early.
        upload: Until the server has the reply.
    """

    download: ArrayLike
    training: ArrayLike
    upload: ArrayLike


Timing: TypeAlias = Callable[[Job], JobTime | ArrayLike]


class Speeds(NamedTuple):
    """A timing function in which each client has constant speeds. It is a pytree.

    Make one with `of` or `lognormal`, outside `jit`.

    Example:
        >>> speeds = fa.Speeds.of([100, 25], download_mbps=20, upload_mbps=[5, 1])
        >>> speeds.seconds_a_sample.round(2)
        array([0.01, 0.04], dtype=float32)
    """

    # These are reciprocals, because a GPU rounds a quotient otherwise than a CPU does.
    seconds_a_sample: np.ndarray
    seconds_a_byte_down: np.ndarray
    seconds_a_byte_up: np.ndarray

    @classmethod
    def of(
        cls,
        samples_per_second: npt.ArrayLike,
        download_mbps: npt.ArrayLike = np.inf,
        upload_mbps: npt.ArrayLike = np.inf,
    ) -> "Speeds":
        """Takes a speed for each client, and bandwidths in megabits a second, for each or all."""
        given = samples_per_second, download_mbps, upload_mbps
        samples, down, up = np.broadcast_arrays(*(np.asarray(each, float) for each in given))
        if samples.ndim != 1 or not np.all(np.array([samples, down, up]) > 0):
            raise InputError("Speeds must be above 0, and there must be one for each client.")
        per_second = samples, down * _BYTES_A_MEGABIT, up * _BYTES_A_MEGABIT
        return cls(*((1 / each).astype(np.float32) for each in per_second))

    @classmethod
    def lognormal(cls, seed: int, clients: int, sigma: float) -> "Speeds":
        """Draws each client's three speeds, independently.

        Their medians are 100 samples a second, 20 megabits a second down, and 5 up. `sigma` is
        the deviation of their logarithms, so with 0 all clients are alike.
        """
        check_number("sigma", sigma, "at least 0", lambda value: value >= 0)
        random = np.random.RandomState([check_whole("seed", seed, 0, 2**32 - 1), Purpose.SPEEDS])
        factors = np.exp(sigma * random.standard_normal((check_whole("clients", clients), 3)))
        return cls.of(*(factors * _MEDIAN_SPEEDS).T)

    def __call__(self, job: Job) -> JobTime:
        own = take_rows(self, job.client)
        return JobTime(
            download=job.bytes_down * own.seconds_a_byte_down,
            training=job.samples * own.seconds_a_sample,
            upload=job.bytes_up * own.seconds_a_byte_up,
        )
