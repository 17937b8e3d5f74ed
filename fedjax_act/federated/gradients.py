"""The gradient on one batch, taken whole or summed over pieces of the batch."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple, TypeAlias

import jax

from fedjax_act.data.batching import mean_over_batches
from fedjax_act.errors import InputError
from fedjax_act.federated.loss import LossOutput
from fedjax_act.nn.kernels.arithmetic import with_compiled_arithmetic
from fedjax_act.trees import PyTree

# objective(params, samples, mask) gives the number to descend on, and the loss's output.
Objective: TypeAlias = Callable[[PyTree, PyTree, jax.Array], tuple[jax.Array, LossOutput]]


class Batch(NamedTuple):
    samples: PyTree
    mask: jax.Array
    piece_size: int | None  # None if the batch is never cut

    @property
    def is_cut(self) -> bool:
        return self.piece_size is not None and self.piece_size < len(self.mask)

    def mean_over_pieces(self, function: Callable[[PyTree, jax.Array], PyTree]) -> PyTree:
        """Returns the mean over the real samples, from `function(samples, mask)` of each piece."""
        assert self.piece_size is not None
        size, most = self.mask.sum(), len(self.mask)
        return mean_over_batches(function, self.samples, size, self.piece_size, most)


def batch_gradient(objective: Objective, params: PyTree, batch: Batch) -> tuple[LossOutput, PyTree]:
    """Returns the loss's output on the batch, and the objective's gradient.

    Where the batch is cut, the output lacks the logits and the features.
    """

    def differentiate(samples: PyTree, mask: jax.Array) -> tuple[LossOutput, PyTree]:
        gradient_of = jax.grad(objective, has_aux=True)
        gradient, output = with_compiled_arithmetic(lambda: gradient_of(params, samples, mask))
        return replace(output, logits=None, features=None) if batch.is_cut else output, gradient

    if not batch.is_cut:
        return differentiate(batch.samples, batch.mask)
    output, gradient = batch.mean_over_pieces(differentiate)
    if output.weight is not None:
        raise InputError(
            "micro_batch_size would change this loss, whose samples differ in weight. Leave it out."
        )
    if jax.tree.leaves(output.statistics):
        raise InputError(
            f"micro_batch_size would change this loss, which updates "
            f"{', '.join(output.statistics)} from the whole batch. Leave it out."
        )
    return output, gradient
