"""FFA-LoRA, from "Improving LoRA in Privacy-preserving Federated Learning" (Sun et al., 2024)."""

from fedjax_act.federated.loss import Variables
from fedjax_act.federated.rule import Rule
from fedjax_act.nn.lora import LORA_A
from fedjax_act.trees import PyTree, select_leaves


class FFALoRA(Rule):
    """FFA-LoRA (Sun et al., 2024): each adapter's A stays random, and only B trains and travels.

    All clients have the same A, so the mean of their B gives the mean of their merged weights.
    """

    def trainable(self, variables: Variables) -> list[str]:
        return [f"!*/{LORA_A}"]

    def uploaded_variables(self, variables: Variables) -> PyTree:
        return select_leaves(variables, lambda path: path[-1] != LORA_A)
