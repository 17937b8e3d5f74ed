"""Resolving a run's options, once, into its parts, and composing the pure core from those."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from fedjax_act.config.config import Config
from fedjax_act.config.form import Form
from fedjax_act.config.hyperparameters import Hyperparameters, hyperparameters_of, option_values
from fedjax_act.config.parts.clients import resolve_sampler
from fedjax_act.config.parts.data import resolve_augmentation
from fedjax_act.config.parts.model import Model, resolve_model
from fedjax_act.config.parts.norm import build_constraints
from fedjax_act.config.parts.optimizer import Optimizer, resolve_optimizer
from fedjax_act.config.parts.rule import Method, resolve_method
from fedjax_act.config.parts.schedule import ScheduleParts, resolve_schedule
from fedjax_act.config.parts.task import resolve_task
from fedjax_act.config.parts.uploads import Stages, resolve_stages
from fedjax_act.config.user_code import UserCode
from fedjax_act.data.augment import Augment
from fedjax_act.federated.federate import federate
from fedjax_act.federated.loss import Loss
from fedjax_act.federated.sampling import Sampler
from fedjax_act.federated.schedule.scheduler import Scheduler
from fedjax_act.federated.state import Algorithm
from fedjax_act.tasks.task import Task


@dataclass(frozen=True, kw_only=True)
class Parts:
    """What a run is made of. From here on, built-in and users' parts are alike.

    Its methods take the options that are traced, so runs that differ in those share a program.
    """

    config: Config
    form: Form
    task: Task
    augment: Augment | None
    model: Model
    method: Method
    optimizer: Optimizer
    sampler: Sampler
    schedule: ScheduleParts
    stages: Stages

    def network(
        self, hyperparameters: Hyperparameters, rounds_done: jax.Array | None = None
    ) -> nn.Module:
        """Makes the network. Only one that is to train needs `rounds_done`."""
        return self.model.build(option_values(self.config, hyperparameters), rounds_done)

    def algorithm(self, hyperparameters: Hyperparameters, loss: Loss, **options: Any) -> Algorithm:
        """Makes the algorithm that trains on `loss`, with further `options` of `federate`."""
        config, optimizer = self.config, self.optimizer
        values = option_values(config, hyperparameters)
        return federate(
            self.method.build_rule(values),
            loss,
            partial(optimizer.build, values),
            rate=None if optimizer.has_own_rate else partial(optimizer.rate, values),
            rate_factor=partial(optimizer.rate_factor, values),
            batch_size=config.batch_size,
            epochs=1 if config.local_steps else config.local_epochs,
            local_steps=config.local_steps,
            keep_momentum=config.keep_momentum,
            freeze=config.freeze,
            fine_tune_epochs=config.fine_tune_epochs or 0,
            constraints=build_constraints(values),
            aggregation=config.aggregation,
            server_optimizer=self.method.build_server_optimizer(values, config.uses_pn),
            drop_diverged=config.drop_diverged,
            **self.stages.build(values) | options,
        )

    def scheduler(self, hyperparameters: Hyperparameters, algorithm: Algorithm) -> Scheduler:
        """Makes what plans the algorithm's rounds, for a run that `is_scheduled`."""
        config = self.config
        return Scheduler(
            algorithm=algorithm,
            terms=self.schedule.build(option_values(config, hyperparameters)),
            sizes=hyperparameters["client_sizes"],
            seen=hyperparameters.get("seen_ids", jnp.arange(config.clients)),
            size=config.cohort_size,
            concurrency=config.clients_at_work if config.is_asynchronous else None,
        )

    def for_adapting(
        self, hyperparameters: Hyperparameters, loss: Loss, **options: Any
    ) -> Algorithm:
        """Makes the algorithm by which clients adapt before a test.

        Its rate follows no schedule, because a late round's would leave a model as it is.
        """
        steady = replace(self.config, lr_schedule="constant", warmup_rounds=0)
        parts = replace(self, optimizer=replace(self.optimizer, config=steady))
        rate = hyperparameters.get("fine_tune_lr", hyperparameters["lr"])
        return parts.algorithm(hyperparameters | {"lr": rate}, loss, **options)


def resolve_parts(config: Config, form: Form, code: UserCode) -> Parts:
    return Parts(
        config=config,
        form=form,
        task=resolve_task(config.task, form.classes, code),
        augment=resolve_augmentation(config, form),
        model=resolve_model(config, form, code),
        method=resolve_method(config, code),
        optimizer=resolve_optimizer(config, code),
        sampler=resolve_sampler(config),
        schedule=resolve_schedule(config, code),
        stages=resolve_stages(config, form.classes, code),
    )


def network_of(config: Config, form: Form, code: UserCode) -> nn.Module:
    """Makes the network alone, for testing. It imports the code of no other part."""
    values = option_values(config, hyperparameters_of(config))
    return resolve_model(config, form, code).build(values, None)
