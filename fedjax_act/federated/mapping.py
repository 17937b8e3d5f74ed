"""The one client mapper: `vmap` over a chunk, a sum over chunks, and a sum over devices."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.sharding import Mesh, PartitionSpec

from fedjax_act.data.batching import batch_positions, even_size
from fedjax_act.federated.aggregation import WeightedSum, weighted_sum
from fedjax_act.federated.briefing import Briefing
from fedjax_act.loops import largest_side_by_side
from fedjax_act.nn.kernels.shared_scan import shared_scan
from fedjax_act.trees import PyTree, take_rows

_DEFAULT_SAMPLES = 1024  # in training at one time, on one accelerator
_LARGEST_DEFAULT_CHUNK = 10


class Client(NamedTuple):
    """One member of a cohort or, with an axis in front, all of them."""

    id: jax.Array
    row: jax.Array  # in the tables of `State`
    start: jax.Array  # of its samples in `Clients.held`
    size: jax.Array
    briefing: Briefing = Briefing()  # without the models, which all members share


class Upload(NamedTuple):
    """What one client hands back."""

    weight: jax.Array
    summed: PyTree  # added up as chunks finish, so its memory does not grow with the cohort
    stacked: PyTree  # kept for each client


def default_room(samples: int) -> int:
    """Returns how many clients a device trains at once, given only their samples in a step."""
    if jax.default_backend() == "cpu":  # More would overflow its cache.
        return 1
    return min(_LARGEST_DEFAULT_CHUNK, max(1, _DEFAULT_SAMPLES // samples))


def choose_chunk(requested: int | None, cohort_size: int, room: int, devices: int) -> int:
    """Returns how many clients train side by side: by default, even chunks of at most `room`."""
    share = math.ceil(cohort_size / devices)
    if requested is not None:
        return min(requested, share)
    return even_size(share, room)


def map_clients(
    work: Callable[[PyTree, Client], Upload],
    shared: PyTree,
    cohort: Client,
    chunk: int,
    mesh: Mesh | None,
    skip_idle: bool = False,
    on_cores: bool = False,
) -> tuple[WeightedSum, PyTree]:
    """Calls `work` with `shared` and each client. Returns the uploads' sum and stack.

    Arrays come in through `shared`: one that `work` closed over would keep its type from outside
    `shard_map`, which `zeros_like` refuses. With `skip_idle`, a chunk without samples gives zeros.
    With `on_cores`, which is for a CPU without a mesh, each core takes one chunk at a time.
    """
    run = partial(_run_chunks, work, chunk, skip_idle, on_cores)
    if mesh is not None:
        run = _spread(run, mesh)
    size = len(cohort.id)
    devices = 1 if mesh is None else mesh.size
    numbers = jnp.arange(devices * math.ceil(size / (devices * chunk)))
    if skip_idle:  # Padding comes last, so the devices take turns.
        numbers = numbers.reshape(-1, devices).T.ravel()
    total, stacked = run(shared, cohort, numbers)
    if skip_idle and devices > 1:
        stacked = take_rows(stacked, jnp.argsort(numbers))
    return total, jax.tree.map(lambda leaf: jax.lax.collapse(leaf, 0, 2)[:size], stacked)


def _run_chunks(
    work: Callable[[PyTree, Client], Upload],
    chunk: int,
    skip_idle: bool,
    on_cores: bool,
    shared: PyTree,
    cohort: Client,
    numbers: jax.Array,
) -> tuple[WeightedSum, PyTree]:
    # Jitted so that finding the sum's shapes and running the loop share one trace.
    @jax.jit
    def run_chunk(number: jax.Array) -> tuple[WeightedSum, PyTree]:
        positions, real = batch_positions(number, chunk, len(cohort.id))
        clients = take_rows(cohort, positions)
        clients = clients._replace(size=jnp.where(real, clients.size, 0))
        if chunk == 1:  # Under vmap, every step would copy its state to guard finished clients.
            uploads = jax.tree.map(lambda leaf: leaf[None], work(shared, take_rows(clients, 0)))
        else:
            uploads = jax.vmap(partial(work, shared))(clients)
        return weighted_sum(uploads.summed, jnp.where(real, uploads.weight, 0)), uploads.stacked

    def add_chunk(total: WeightedSum, number: jax.Array) -> tuple[WeightedSum, PyTree]:
        summed, stacked = run_chunk(number)
        return optax.tree.add(total, summed), stacked

    def largest_size(number: jax.Array) -> jax.Array:
        positions, real = batch_positions(number, chunk, len(cohort.id))
        return jnp.where(real, cohort.size[positions], 0).max()

    def add_unless_idle(total: WeightedSum, number: jax.Array) -> tuple[WeightedSum, PyTree]:
        busy = largest_side_by_side(largest_size(number) > 0)
        return jax.lax.cond(busy, add_chunk, lambda total, _: (total, no_rows), total, number)

    no_sum, no_rows = optax.tree.zeros_like(run_chunk.eval_shape(numbers[0]))
    add = add_unless_idle if skip_idle else add_chunk
    if on_cores:
        return shared_scan(add, no_sum, jax.vmap(largest_size)(numbers), skip_idle)
    return jax.lax.scan(add, no_sum, numbers)


def _spread(
    run_chunks: Callable[..., tuple[WeightedSum, PyTree]], mesh: Mesh
) -> Callable[..., tuple[WeightedSum, PyTree]]:
    """Has each device run its share of the chunks, and gives all of them the whole result."""
    axes = mesh.axis_names

    def on_device(*arguments: PyTree) -> tuple[WeightedSum, PyTree]:
        total, stacked = run_chunks(*arguments)
        return jax.lax.psum(total, axes), jax.lax.all_gather(stacked, axes, tiled=True)

    # With check_vma, JAX would sum the gradient of the shared weights over devices, which
    # silently mixes clients.
    return jax.shard_map(
        on_device,
        mesh=Mesh(mesh.devices, axes),  # Its axes are automatic, whatever the caller's are.
        in_specs=(PartitionSpec(), PartitionSpec(), PartitionSpec(axes)),
        out_specs=PartitionSpec(),
        check_vma=False,
    )
