"""FedAvg (McMahan et al., 2017)."""

from typing import Any

from fedjax_act.federated.federate import federate
from fedjax_act.federated.keywords import ClientOptimizer
from fedjax_act.federated.loss import Loss
from fedjax_act.federated.rule import Rule
from fedjax_act.federated.state import Algorithm


def fedavg(loss: Loss, optimizer: ClientOptimizer, **options: Any) -> Algorithm:
    """Makes FedAvg: each client trains from the server's model, and the server takes the mean.

    Args:
        loss: `loss(variables, key, batch, mask)`, the mean over the samples that `mask` marks.
        optimizer: The clients' optax optimiser. Its state starts afresh in each round, and so
            does an optax schedule inside it. For a rate that follows the rounds, give a function
            from the number of rounds done to an optimiser: `lambda n: optax.sgd(schedule(n))`.
        batch_size: Required. A client's short last batch is kept.
        epochs: Passes over a client's samples in a round, each in a new order. Default 1.
        local_steps: In place of `epochs`, the steps that every client takes. It goes through
            the batches of as many epochs as that needs.
        augment: `augment(key, batch)`, applied to every training batch.
        constraints: How the loss's residuals are held near 0. Default `Constraints()`.
        aggregation: "uniform", the default, weighs the cohort equally and "samples" by size.
            "population" weighs by the share of all clients' samples, which shrinks the step.
        server_optimizer: Gets the negated mean update of `params` as its gradient. The default,
            `optax.sgd(1.0)`, moves to the mean. With momentum this is FedAvgM, with
            `server_adam()` FedAdam, and with `server_yogi()` FedYogi.
        keep_momentum: Each client keeps its optimiser's state between rounds. `init` then
            needs the number of `clients`.
        drop_diverged: Leave clients that are not finite out of the mean, and go on.
        client_chunk: Clients trained side by side on a device. By default 1 on a CPU, else up
            to 10, and up to 1,024 samples in all.
        micro_batch_size: Sum a batch's gradient over pieces of this size, which all get the
            step's key. Exact where the loss treats each sample on its own.
        mesh: The cohort is spread over all devices of this `jax.sharding.Mesh`. Each of them
            holds the whole state and data.
        freeze: Patterns of the parameters that do not train, such as `["conv1", "layer*"]`. One
            that starts with "!" thaws. The optimisers and the rule see only the others.
        fine_tune_epochs: In `Algorithm.adapted`, each client trains a copy of its model for so
            long, at the last round's rate. Default 0.
        transform: A `Transform` of each client's update, such as `error_feedback(top_k(0.01))`.
        aggregator: An `Aggregator` in place of the mean, such as `median()`. A client that is not
            finite then has no vote, and the run goes on.
        server_transform: A `Transform` of the aggregate, before the rule combines it.
        attack: An `Attack`, such as `sign_flip()`.
        attackers: The ids of the clients that make the attack. They may be traced.
        privacy: A `Privacy`, which clips after `transform` and adds noise to the sum.
    """
    return federate(Rule(), loss, optimizer, **options)
