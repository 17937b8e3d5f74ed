"""FedLC, from "Federated Learning with Label Distribution Skew via Logits Calibration"."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from fedjax_act.errors import InputError, check_number
from fedjax_act.federated.loss import LossOutput, cross_entropy, masked_mean
from fedjax_act.federated.rule import Rule
from fedjax_act.federated.visit import Visit
from fedjax_act.trees import PyTree

_ABSENT = 1e-8  # The count of a class that a client lacks, which keeps its margin finite.


@dataclass(frozen=True)
class FedLC(Rule):
    """FedLC (Zhang et al., 2022): clients calibrate their logits for their own label skew.

    A client with n_y samples of class y descends on the cross-entropy of
    `logit_y - tau * n_y^(-1/4)`. It needs a loss that returns logits, as `classifier` does, and
    labels as "y". Tests use the plain logits.

    Attributes:
        tau: Scales the margins. At 0 this is FedAvg.
    """

    tau: ArrayLike = 1.0

    def __post_init__(self) -> None:
        check_number("tau", self.tau, "at least 0", lambda value: value >= 0)

    def before_training(self, visit: Visit) -> jax.Array:
        def class_shares(visit: Visit) -> jax.Array:
            logits = jax.eval_shape(visit.forward, visit.start["params"]).logits
            if logits is None:
                raise InputError("FedLC needs a loss that returns a LossOutput with logits.")
            labels = jax.nn.one_hot(visit.batch["y"], logits.shape[-1])
            return labels.mean(axis=0, where=visit.mask[:, None])

        counts = visit.size * visit.mean(class_shares)
        return jnp.maximum(counts, _ABSENT) ** -0.25 * self.tau

    def local_loss(self, visit: Visit, params: PyTree, output: LossOutput) -> jax.Array:
        calibrated = output.logits - visit.prepared[None]
        return masked_mean(cross_entropy(calibrated, visit.batch["y"]), visit.mask)
