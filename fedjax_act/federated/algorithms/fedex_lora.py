"""FedEx-LoRA, from "Exact Aggregation for Federated and Efficient Fine-Tuning" (2025)."""

from collections.abc import Mapping
from typing import ClassVar

import optax

from fedjax_act.errors import InputError
from fedjax_act.federated.loss import Variables
from fedjax_act.federated.rule import Reply, Rule, Tally
from fedjax_act.federated.visit import Visit
from fedjax_act.nn.lora import RESIDUAL, products
from fedjax_act.trees import PyTree

_NEEDS_EACH_UPLOAD = (
    "The server multiplies each client's own two adapters, which this would hide or change. "
    "FFA-LoRA is exact too, and needs only their sum."
)


class FedExLoRA(Rule):
    """FedEx-LoRA (Singhal et al., 2025): the server's model is the mean of the merged models.

    A and B are averaged apart. The server adds `mean(A @ B) - mean(A) @ mean(B)` to a residual,
    which is part of its variables and of each download. It needs `add_adapters(residual=True)`,
    and a server's rate of 1.
    """

    unsupported: ClassVar[Mapping[str, str]] = dict.fromkeys(
        ("privacy", "transform", "server_transform", "aggregator", "attack"), _NEEDS_EACH_UPLOAD
    )

    def reply(self, visit: Visit, trained: Variables) -> Reply:
        if RESIDUAL not in trained:
            raise InputError("FedEx-LoRA needs the variables of add_adapters(residual=True).")
        return Reply(
            update=optax.tree.sub(trained, visit.server), extra=products(trained["params"])
        )

    def combine(self, tally: Tally) -> tuple[Variables, PyTree]:
        averaged = optax.tree.add(tally.server["params"], tally.update["params"])
        missed = optax.tree.sub(tally.extra, products(averaged))
        return {**tally.update, RESIDUAL: missed}, None

    def further_traffic(self, tally: Tally) -> tuple[PyTree, PyTree]:
        return None, tally.server[RESIDUAL]  # The products follow from the adapters that are sent.
