"""A start for Population Normalization that meets its constraints, without pooling images."""

from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from fedjax_act.data.batching import batch_positions, shuffle
from fedjax_act.data.clients import Clients
from fedjax_act.errors import check_whole
from fedjax_act.federated.loss import Variables
from fedjax_act.federated.sampling import sample
from fedjax_act.keys import Purpose, derive
from fedjax_act.nn.adapter import Model, apply, around_layers
from fedjax_act.nn.moments import channel_means, over_channels, over_real_samples, widened
from fedjax_act.nn.population import PopulationNorm
from fedjax_act.trees import PyTree, take_rows

_AXIS = "calibrating_clients"


def calibrate(
    model: Model,
    variables: Variables,
    key: jax.Array,
    data: PyTree,
    clients: Clients,
    *,
    samples: int = 1024,
) -> Variables:
    """Starts each PN layer's mu and gamma at the mean and spread of its input.

    The clients run forward side by side on up to `samples` images in all. At each PN layer they
    exchange sums by channel and nothing else, so the next layer already sees normalised input.

    Args:
        model: As for `classifier`.
        variables: From `model.init`.
        key: Decides the clients and their images.
        data: Holds the images, as "x".
        clients: Who holds which rows of `data`.
        samples: The most images to use.

    Returns:
        The new variables. Without PN layers, they are those that were given.
    """
    if "multipliers" not in variables:
        return variables
    count = min(len(clients.sizes), check_whole("samples", samples))
    cohort = sample(derive(key, Purpose.CALIBRATION), 0, clients, count)
    members = cohort.members
    per_client = min(members.capacity, samples // count)

    def pick_rows(client: tuple[jax.Array, ...]) -> tuple[jax.Array, jax.Array]:
        id, start, size = client
        own_key = derive(key, Purpose.CALIBRATION, id)
        order = shuffle(own_key, size, members.capacity, seldom_full=True)
        positions, mask = batch_positions(0, per_client, size)
        return members.held[start + order[positions]], mask

    def run_client(rows: jax.Array, mask: jax.Array, size: jax.Array) -> PyTree:
        def over_everyone(x: jax.Array, is_real: jax.Array) -> jax.Array:
            own = over_real_samples(channel_means(x), is_real)
            return jax.lax.psum(size * own, _AXIS) / jax.lax.psum(size, _AXIS)

        def start_layer(layer: nn.Module, call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
            if isinstance(layer, PopulationNorm):
                x = widened(args[0] if args else kwargs["x"])
                is_real = (
                    mask if kwargs.get("mask") is None else kwargs["mask"]
                )  # It may be tokens'.
                mean = over_everyone(x, is_real)
                variance = over_everyone((x - over_channels(mean, x)) ** 2, is_real)
                # A constant channel has no spread to divide by, only rounding.
                varies = variance > 1e-10 * mean**2
                layer.start_at(mean, jnp.where(varies, jax.lax.rsqrt(variance), 1))
            return call(*args, **kwargs)

        images = take_rows(data["x"], rows)
        with around_layers(start_layer):
            return apply(model, variables, images, mask=mask, mutable="params")[1]["params"]

    everyone = jax.vmap(run_client, out_axes=None, axis_name=_AXIS)
    rows, masks = jax.lax.map(pick_rows, (cohort.ids, members.starts, cohort.sizes))
    return {**variables, "params": everyone(rows, masks, cohort.sizes)}
