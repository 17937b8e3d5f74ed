"""Every option of a run, declared once: its default, its rule and its help."""

import math
from dataclasses import dataclass, field, fields
from fractions import Fraction
from typing import Any

from fedjax_act.data.sources import NAMED_DATASETS, check_source
from fedjax_act.errors import InputError
from fedjax_act.federated.aggregation import AGGREGATIONS
from fedjax_act.nn.activations import ACTIVATIONS
from fedjax_act.nn.models import MODELS
from fedjax_act.study import checks


def option(default: Any, check: checks.Check, help: str) -> Any:
    return field(default=default, metadata={"check": check, "help": help})


def _choice(default: str, choices: Any, help: str) -> Any:
    return option(default, checks.one_of(choices), f"{help}: {', '.join(choices)}.")


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


@dataclass(frozen=True, kw_only=True)
class Config:
    """The defaults are the activation paper's protocol.

    A `config.json` that lacks an option gets its default, so a new option's default must be
    the behaviour from before it existed.
    """

    act: str = _choice("relu", ACTIVATIONS, "The activation")
    model: str = _choice("convnet4", MODELS, "The network")
    width: int | None = option(
        None, checks.optional(checks.whole()), "The first layer's filters. None: the model's own."
    )

    dataset: str = option(
        "cifar10", check_source, f"{', '.join(NAMED_DATASETS)}, or the path of an .npz file."
    )
    data_dir: str | None = option(
        None, checks.optional(checks.path), "The folder with CIFAR's binary files. None: download."
    )
    crop_padding: int = option(4, checks.whole(0), "Pixels of padding before the random crop.")
    flip: bool = option(True, checks.switch, "Mirror half of the training images.")

    clients: int = option(100, checks.whole(), "Clients in the federation.")
    participation: float = option(0.2, checks.fraction, "The share of clients in each round.")
    partition: str = _choice("dirichlet", ("dirichlet",), "How the data is divided")
    alpha: float = option(0.1, checks.positive, "Dirichlet concentration; lower is more skewed.")

    algorithm: str = _choice("fedavg", ("fedavg",), "The algorithm")
    aggregation: str = _choice("uniform", AGGREGATIONS, "How updates are weighted")
    server_lr: float = option(1.0, checks.positive, "Scales the server's step; 1 is the mean.")
    drop_diverged: bool = option(
        False, checks.switch, "Leave out clients that are not finite, instead of ending the run."
    )

    rounds: int = option(200, checks.whole(), "Federated rounds.")
    local_epochs: int = option(5, checks.whole(), "A client's passes over its data in a round.")
    batch_size: int = option(64, checks.whole(), "Images in a training step.")
    lr: float = option(0.01, checks.positive, "The clients' SGD rate.")
    lr_milestones: tuple[int, ...] = option(
        (50, 75), checks.round_numbers, "The rounds after which the rate decays."
    )
    lr_decay: float = option(0.1, checks.fraction, "The rate's factor at each milestone.")
    momentum: float = option(0.9, checks.below_one, "The clients' SGD momentum.")
    keep_momentum: bool = option(False, checks.switch, "Clients keep momentum between rounds.")
    weight_decay: float = option(1e-4, checks.not_negative, "Times a weight, joins its gradient.")
    seed: int = option(0, checks.whole(0), "Decides the split, weights, cohorts and batches.")

    eval_every: int = option(1, checks.whole(), "Rounds between tests; the last is always tested.")
    eval_batch_size: int | None = option(
        None, checks.optional(checks.whole()), "Test images at a time. None: by device."
    )
    client_chunk: int | None = option(
        None, checks.optional(checks.whole()), "Clients trained side by side. None: by device."
    )
    micro_batch_size: int | None = option(
        None, checks.optional(checks.whole()), "Images in one piece of a batch. None: by device."
    )
    precision: str = _choice("float32", ("float32", "bfloat16"), "The type of the computation")

    def __post_init__(self) -> None:
        self.check_each()
        if self.data_dir is not None and self.dataset != "cifar10":
            raise InputError(
                f"--data-dir holds CIFAR's files, but --dataset is {self.dataset}. "
                "Add --dataset=cifar10, or leave --data-dir out."
            )

    def check_each(self) -> None:
        """Put each value into its usual form, or raise."""
        for declared in fields(self):
            value = declared.metadata["check"](flag_of(declared.name), getattr(self, declared.name))
            object.__setattr__(self, declared.name, value)

    @property
    def cohort_size(self) -> int:
        # Exact, because 0.29 * 50 is 14.499... in floating point. Halves round up.
        return max(1, math.floor(Fraction(str(self.participation)) * self.clients + Fraction(1, 2)))


OPTIONS = tuple(declared.name for declared in fields(Config))
