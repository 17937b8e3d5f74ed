"""FedAvg (McMahan et al., 2017)."""

import optax

from fedjax_act.data.augment import Augment
from fedjax_act.errors import check_choice
from fedjax_act.federated.aggregation import AGGREGATIONS
from fedjax_act.federated.algorithm import Algorithm
from fedjax_act.federated.local import LocalTraining
from fedjax_act.federated.loss import Loss
from fedjax_act.federated.rounds import ClientOptimizer, Rounds


def fedavg(
    loss: Loss,
    optimizer: ClientOptimizer,
    *,
    batch_size: int,
    epochs: int = 1,
    augment: Augment | None = None,
    aggregation: str = "uniform",
    server_optimizer: optax.GradientTransformation | None = None,
    keep_momentum: bool = False,
    drop_diverged: bool = False,
    client_chunk: int | None = None,
    micro_batch_size: int | None = None,
) -> Algorithm:
    """Each client of the cohort trains from the server's model, and the server takes the mean.

    Args:
        loss: `loss(variables, key, batch, mask)`, the mean over the samples that `mask` marks.
        optimizer: The clients' optax optimiser. For a schedule, a function that takes the
            number of rounds done and returns one.
        batch_size: A client's short last batch is kept.
        epochs: Passes over a client's samples in a round, each in a new order.
        augment: `augment(key, batch)`, applied to every training batch.
        aggregation: "uniform" weighs the cohort equally and "samples" by size. "population"
            weighs by the share of all clients' samples, so the step shrinks with participation.
        server_optimizer: Gets the negated mean update of `params` as its gradient. The default,
            `optax.sgd(1.0)`, moves to the mean.
        keep_momentum: Each client keeps its optimiser's state between rounds. `init` then
            needs the number of `clients`.
        drop_diverged: Leave clients that are not finite out of the mean, and go on.
        client_chunk: Clients trained side by side. By default 1 on a CPU, else up to 10.
        micro_batch_size: Sum a batch's gradient over pieces of this size, which all get the
            step's key. Exact where the loss treats each sample on its own.
    """
    rounds = Rounds(
        training=LocalTraining(
            loss=loss,
            epochs=epochs,
            batch_size=batch_size,
            micro_batch_size=micro_batch_size,
            augment=augment,
        ),
        optimizer=optimizer,
        server_optimizer=server_optimizer or optax.sgd(1.0),
        aggregation=check_choice("aggregation", aggregation, AGGREGATIONS),
        keep_momentum=keep_momentum,
        drop_diverged=drop_diverged,
        client_chunk=client_chunk,
    )
    return Algorithm(init=rounds.init, step=rounds.step)
