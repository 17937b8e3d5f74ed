"""How much work and memory a run means, counted without training."""

import math
from dataclasses import dataclass

import numpy as np

from fedjax_act.config.form import name_samples
from fedjax_act.data.memory import check_fits
from fedjax_act.errors import InputError
from fedjax_act.training.experiment import Experiment


@dataclass(frozen=True, kw_only=True)
class RunCost:
    training_images: int  # expected, since clients' sizes may differ
    test_images: int
    operations: int  # as if convolutions were direct; a backward pass counts as two forward
    least_bytes: int  # weights and their copies; images and activations come on top
    relative_work: float = 1  # the training's computing as a multiple of FedAvg's
    stack_bytes: int = 0  # the cohort's uploads side by side, which are among those
    host_bytes: int = 0  # the state of the clients that can be drawn, where the host keeps it
    noun: str = "samples"  # what messages call them

    def describe(self) -> str:
        tera = self.operations / 1e12
        work = f"{tera:,.2f} TFLOP" if tera >= 0.1 else f"{1000 * tera:.3g} GFLOP"
        trained, tested = self.training_images, self.test_images
        return f"{trained:,} training {self.noun}, {tested:,} test {self.noun}, {work}"


def count_run_cost(experiment: Experiment) -> RunCost:
    config, dataset, cost = experiment.config, experiment.dataset, experiment.cost
    size = len(dataset.train["y"]) / config.clients
    epochs = config.local_epochs
    if config.local_steps:  # An epoch's last batch is short.
        epochs = config.local_steps / math.ceil(size / config.batch_size)
    training_images = round(config.rounds * config.cohort_size * epochs * size)
    tested = sum(len(dataset.splits[role]["y"]) for role in experiment.servers_splits)
    if experiment.traits.personal:
        tested += sum(len(test.rows) for test in experiment.client_tests.values())
    tests = math.ceil(config.rounds / config.eval_every)
    test_images = tests * tested
    fine_tuned = tests * (config.fine_tune_epochs or 0) * len(dataset.train["y"])
    rule = experiment.parts.method.build_rule(vars(config))
    relative_work = np.asarray(rule.relative_work(epochs)).item()
    passes = round(relative_work * training_images) + fine_tuned
    # Each training client has weights, a gradient and momentum. A chunk that is not given shrinks.
    chunk = experiment.tuning.client_chunk if config.client_chunk else 1
    traits, from_host = experiment.traits, experiment.tuning.host_feed
    # Beside them are the running sum, and three states with the clients' tables.
    training = 4 * (1 + 3 * chunk) * traits.trained_parameters
    rows = config.cohort_size if from_host else config.clients
    state = traits.server_bytes + rows * traits.client_bytes
    if config.is_asynchronous:  # Running jobs need at least so many models, and a round its own.
        models = config.clients_at_work // config.cohort_size + config.cohort_size
        training += 4 * models * traits.trained_parameters
    drawn = min(config.clients, config.rounds * config.cohort_size)
    return RunCost(
        training_images=training_images,
        test_images=test_images,
        operations=cost.operations * (3 * passes + test_images),
        least_bytes=training + 3 * state + 2 * traits.stack_bytes,
        relative_work=relative_work,
        stack_bytes=traits.stack_bytes,
        host_bytes=drawn * traits.client_bytes if from_host else 0,
        noun=name_samples(experiment.parts.form.shape),
    )


def total_cost(costs: list[RunCost]) -> RunCost:
    """Returns the cost of runs that follow one another."""
    return RunCost(
        training_images=sum(cost.training_images for cost in costs),
        test_images=sum(cost.test_images for cost in costs),
        operations=sum(cost.operations for cost in costs),
        least_bytes=max((cost.least_bytes for cost in costs), default=0),
        noun="images" if all(cost.noun == "images" for cost in costs) else "samples",
    )


def check_memory(cost: RunCost, available: int | None) -> None:
    # The state is there once in a mapped file, and twice while a checkpoint replaces another.
    check_fits(3 * cost.host_bytes, "The state of the clients that are drawn, and its checkpoints,")
    if available is not None and cost.least_bytes > available:
        raise InputError(
            f"The weights alone need {cost.least_bytes / 1e9:,.1f} GB, and the device has "
            f"{available / 1e9:,.1f} GB. Lower --width or --client-chunk, or where "
            "clients keep their momentum or an algorithm's memory or their uploads are stacked, "
            "--participation or --clients."
        )
