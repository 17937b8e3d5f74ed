"""Running a user's model on made-up samples, to see what it really does."""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax.errors import InvalidRngError, ModifyScopeVariableError

from fedjax_act.data.sources.labels import some
from fedjax_act.errors import InputError
from fedjax_act.nn.adapter import apply, around_layers, initialize
from fedjax_act.nn.kernels.build import kernel_choice
from fedjax_act.nn.nnx import Trace
from fedjax_act.tasks.classification import Classification
from fedjax_act.tasks.objective import training_output
from fedjax_act.tracing import Program, reads_as_indices, trace
from fedjax_act.trees import PyTree, leaf_paths

_SAMPLES = 6  # in a made-up batch
_REAL = 4  # of those. The rest stand for padding.
_GIVE_MODE = "Give its __call__ an argument `train`, and pass that on to those layers."


@dataclass(frozen=True, kw_only=True)
class Behaviour:
    layers: list[nn.Module]
    has_statistics: bool
    is_random: bool  # in training
    still_layers: list[str]  # those whose batch statistics training does not move
    moves_statistics: bool
    reads_ids: bool  # whether it takes its input for whole numbers, as an embedding does
    bounded_by: str | None  # the function in which it ends, if that bounds its outputs
    counts_padding: bool


def try_model(model: nn.Module, shape: tuple[int, ...], classes: int) -> Behaviour:
    """Returns what the model does, and refuses one that would train or test in the wrong mode."""
    reads_ids = _reads_ids(model, shape)
    layers: list[nn.Module] = []
    dropped: list[bool] = []

    def note(layer: nn.Module, call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        output = call(*args, **kwargs)
        layers.append(layer)
        if isinstance(layer, nn.Dropout) and isinstance(layer.rate, float) and layer.rate:
            dropped.append(output is not (args[0] if args else kwargs["inputs"]))
        elif isinstance(layer, Trace) and layer.dropped is not None:
            dropped.append(layer.dropped)
        return output

    def trial(batches: jax.Array) -> PyTree:
        variables = initialize(model, jax.random.key(0), batches[0])
        if "params" not in variables:
            raise InputError("it has no parameters to train.")
        tested = _test(model, variables, batches, classes)
        with around_layers(note):
            return tested, *_train(model, _shaken(variables, 0.02), batches)

    # The second batch has other padding. In both, the first two samples are the same.
    batches = np.random.RandomState(0).randn(2, _SAMPLES, *shape).astype(np.float32)
    batches[1, :_REAL] = batches[0, :_REAL]
    batches[:, 1] = batches[:, 0]
    batches[1, _REAL:] += 3
    with kernel_choice("jax"):
        tests, trainings, moved = jax.device_get(jax.jit(trial)(batches))
    tested, in_other_batch, shaken = tests
    trained, with_other_key, with_other_padding = trainings
    if dropped and not any(dropped):
        raise InputError(f"its dropout stays off in training. {_GIVE_MODE}")
    if _differ(tested[:_REAL], in_other_batch[:_REAL]) or _differ(tested[0], tested[1]):
        raise InputError(
            "in testing, a sample's logits depend on the rest of its batch, or on chance, so it "
            f"still acts as in training. {_GIVE_MODE}"
        )
    has_moved = dict(zip(leaf_paths(moved), jax.tree.leaves(moved), strict=True))
    still = ["/".join(path[:-1]) for path in has_moved if not has_moved[path]]
    bounded_by = None
    if np.abs(shaken).max() <= 1 and np.ptp(shaken) > 0:
        sums_to_one = np.allclose(tested.sum(1), 1, atol=0.02)
        bounded_by = "softmax" if sums_to_one else "a sigmoid or the like"
    return Behaviour(
        layers=layers,
        has_statistics=bool(has_moved),
        is_random=any(dropped) or _differ(trained, with_other_key),
        still_layers=list(dict.fromkeys(still)),
        moves_statistics=any(has_moved.values()),
        reads_ids=reads_ids,
        bounded_by=bounded_by,
        counts_padding=_differ(trained[:_REAL], with_other_padding[:_REAL]),
    )


def check_statistics(behaviour: Behaviour, lenient: bool) -> None:
    if behaviour.still_layers and not (lenient and behaviour.moves_statistics):
        raise InputError(
            f"its batch statistics do not move in training, in {some(behaviour.still_layers)}, so "
            f"they would stay 0 and 1. {_GIVE_MODE}"
        )


def check_soundness(behaviour: Behaviour, needs_logits: bool) -> None:
    """Refuses a model that would train, but to a wrong result."""
    if behaviour.bounded_by and needs_logits:
        raise InputError(
            f"it ends in {behaviour.bounded_by}. The loss takes logits and applies softmax itself, "
            "so it would barely learn. Return the last layer's output as it is."
        )
    if behaviour.counts_padding:
        raise InputError(
            "it pools over a batch, and counts the padding of a client's last one. Give its "
            "__call__ an argument `mask`, which marks the real samples, or use Flax's BatchNorm."
        )


def _reads_ids(model: nn.Module, shape: tuple[int, ...]) -> bool:
    def test(x: jax.Array) -> jax.Array:
        return apply(model, initialize(model, jax.random.key(0), x), x)

    def traced(dtype: Any) -> Program | None:
        with kernel_choice("jax"), suppress(Exception):  # The trial that follows names the cause.
            return trace(test, jax.ShapeDtypeStruct((_SAMPLES, *shape), dtype))

    if on_floats := traced(jnp.float32):
        reads_ids = reads_as_indices(on_floats, on_floats.inputs[0])
        if reads_ids and len(shape) > 1:
            raise InputError(
                "it takes its input for whole numbers, and the data was read as images, whose "
                f"pixels reach it scaled. Read it as rows, with --sample-shape={math.prod(shape)}."
            )
        return reads_ids
    if traced(jnp.int32):
        raise InputError(
            "it needs integers, and a run holds all samples as floats. Begin its __call__ with "
            "x = x.astype(int). It then gets whole numbers as they are, with no scaling."
        )
    return False


def _test(model: nn.Module, variables: PyTree, batches: jax.Array, classes: int) -> jax.Array:
    """Returns the logits of each batch in testing, and of the first under large weights."""

    def logits(case: tuple[jax.Array, jax.Array]) -> jax.Array:
        x, shake = case
        try:
            output = apply(model, _shaken(variables, shake), x)
        except (InvalidRngError, ModifyScopeVariableError):
            raise InputError(
                f"in testing it draws random numbers, or changes its variables. {_GIVE_MODE}"
            ) from None
        shapes = jax.tree.map(jnp.shape, output)
        if shapes != (_SAMPLES, classes):
            raise InputError(
                f"for {_SAMPLES} samples it must return logits of shape {(_SAMPLES, classes)}, not "
                f"{shapes}. An argument `classes` gets the number of classes."
            )
        return output.astype(jnp.float32)

    return jax.lax.map(logits, (batches[np.array([0, 1, 0])], jnp.array([0.02, 0.02, 3])))


def _train(model: nn.Module, variables: PyTree, batches: jax.Array) -> tuple[jax.Array, PyTree]:
    """Returns the logits as they are, with another key and with other padding; and what moves."""

    def step(case: tuple[jax.Array, jax.Array]) -> tuple[Any, PyTree]:
        x, seed = case
        batch = {"x": x, "y": jnp.zeros(_SAMPLES, jnp.int32)}
        mask = jnp.arange(_SAMPLES) < _REAL
        key = jax.random.key(seed)
        output = training_output(Classification(), model, variables, key, batch, mask)
        for name, values in output.statistics.items():
            if jax.tree.map(jnp.shape, values) != jax.tree.map(jnp.shape, variables[name]):
                raise InputError(f'its collection "{name}" grows with each call.')
        before, after = (each.get("batch_stats", {}) for each in (variables, output.statistics))
        return jnp.float32(output.logits), jax.tree.map(lambda a, b: (a != b).any(), before, after)

    logits, moved = jax.lax.map(step, (batches[np.array([0, 0, 1])], jnp.array([0, 1, 0])))
    return logits, jax.tree.map(jnp.any, moved)


def _shaken(variables: PyTree, size: Any) -> PyTree:
    """Moves each parameter a little, since a layer that starts at 0 hides all that is before it."""

    def shake(leaf: jax.Array) -> jax.Array:
        ripple = jnp.sin(1 + jnp.arange(leaf.size, dtype=jnp.float32) ** 1.5).reshape(leaf.shape)
        return (leaf + size * ripple).astype(leaf.dtype)

    return {**variables, "params": jax.tree.map(shake, variables["params"])}


def _differ(first: np.ndarray, second: np.ndarray) -> bool:
    return bool(np.abs(first - second).max() > 0.01 * np.abs(first).max())
