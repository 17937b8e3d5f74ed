"""Trying a run's selection and timing on shapes alone, without any model."""

from collections.abc import Callable
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np

from fedjax_act.config.config import Config
from fedjax_act.config.hyperparameters import hyperparameters_of, option_values
from fedjax_act.config.parts.schedule import UNIFORM, resolve_schedule
from fedjax_act.config.parts.uploads import NONE
from fedjax_act.config.user_code import UserCode, blamed_on, is_reference
from fedjax_act.federated.keywords import Options
from fedjax_act.federated.rule import Rule
from fedjax_act.federated.schedule import synchronous
from fedjax_act.federated.schedule.jobs import Dispatcher, Schedule
from fedjax_act.trees import PyTree

SCHEDULE_PARTS = ("timing", "selection")


def schedule_alone(config: Config) -> Config:
    """Returns a config with only the options that a selection and a user's timing can see."""
    return Config(
        timing=config.timing if is_reference(config.timing) else NONE,
        selection=config.selection,
        candidates=config.candidates,
        clients=config.clients,
        participation=config.clients_at_work / config.clients,
    )


def try_schedule(config: Config, code: UserCode) -> None:
    """Refuses a selection or a timing that cannot run, with the line of a user's code."""
    alone = schedule_alone(config)
    if is_reference(alone.timing):
        code.remembered(_try, replace(alone, selection=UNIFORM), "timing")
    if is_reference(alone.selection) or alone.candidates:
        code.remembered(_try, alone, "selection")


def trial_plan(config: Config, code: UserCode) -> tuple[Callable[..., Schedule], PyTree]:
    """Returns a function that plans one round and learns from it, and its arguments' shapes."""
    terms = resolve_schedule(config, code).build(option_values(config, hyperparameters_of(config)))

    def plan(
        key: jax.Array,
        round: jax.Array,
        sizes: jax.Array,
        bytes_down: jax.Array,
        bytes_up: jax.Array,
        losses: jax.Array,
    ) -> Schedule:
        dispatcher = Dispatcher(
            terms=terms,
            options=Options(batch_size=config.batch_size),
            rule=Rule(),
            sizes=sizes,
            seen=jnp.arange(config.clients),
            key=key,
            round=round,
            bytes_down=bytes_down,
            bytes_up=bytes_up,
        )
        blank = dispatcher.blank_schedule(config.cohort_size, None)
        schedule = synchronous.plan_round(dispatcher, blank)
        return dispatcher.learn(schedule, schedule.due, losses)

    shapes = (
        jax.eval_shape(jax.random.key, 0),
        jax.ShapeDtypeStruct((), np.int32),
        jax.ShapeDtypeStruct((config.clients,), np.int32),
        jax.ShapeDtypeStruct((), np.float32),
        jax.ShapeDtypeStruct((), np.float32),
        jax.ShapeDtypeStruct((config.cohort_size,), np.float32),
    )
    return plan, shapes


def _try(config: Config, blamed: str, code: UserCode) -> None:
    with blamed_on(f"--{blamed}", getattr(config, blamed)):
        plan, shapes = trial_plan(config, code)
        jax.eval_shape(plan, *shapes)
