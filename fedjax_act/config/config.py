"""The options of all parts, in the one flat record that flags fill and `config.json` holds."""

from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, get_origin

from fedjax_act.config.options import Role, flag_of
from fedjax_act.config.parts.clients import ClientOptions
from fedjax_act.config.parts.data import DataOptions, check_data_options
from fedjax_act.config.parts.lora import LoRAOptions
from fedjax_act.config.parts.model import ModelOptions
from fedjax_act.config.parts.norm import NormOptions, PopulationOptions, check_norm_options
from fedjax_act.config.parts.optimizer import OptimizerOptions
from fedjax_act.config.parts.privacy import PrivacyOptions
from fedjax_act.config.parts.rule import RuleOptions, check_rule_options
from fedjax_act.config.parts.run import HardwareOptions, RunOptions
from fedjax_act.config.parts.schedule import UNIFORM, ScheduleOptions, buffer_size, is_asynchronous
from fedjax_act.config.parts.task import TaskOptions
from fedjax_act.config.parts.uploads import NONE, StageOptions
from fedjax_act.nn.models.registry import can_choose


@dataclass(frozen=True, kw_only=True)
class Config(
    # A dataclass takes its fields from the last base first. A report's columns are in that order.
    HardwareOptions,
    PopulationOptions,
    OptimizerOptions,
    RunOptions,
    StageOptions,
    PrivacyOptions,
    ScheduleOptions,
    RuleOptions,
    ClientOptions,
    DataOptions,
    LoRAOptions,
    NormOptions,
    ModelOptions,
    TaskOptions,
):
    """Every option of a run. The defaults are the activation paper's protocol.

    A `config.json` that lacks an option gets its default. Where that is not the behaviour from
    before the option existed, `storage/migration.py` gives earlier runs the value that is.
    """

    def __post_init__(self) -> None:
        for name, check in OPTION_CHECKS.items():
            object.__setattr__(self, name, check(flag_of(name), getattr(self, name)))
        check_data_options(self)
        check_rule_options(self)
        check_norm_options(self)

    def title(self) -> str:
        """Returns one line that says what the run trains, and how."""
        network = self.model
        if can_choose("act", self.model):
            network += f" with {self.act}"
        if self.norm not in (None, "none"):
            network += f" and {self.norm}"
        if self.uses_pn:
            network += f" ({self.pn_form})"
        if self.has_frozen_base:
            network += f", LoRA of rank {self.lora}," if self.lora else ", its head alone,"
        training = [self.algorithm]
        if self.algorithm_args:
            training = [f"{self.algorithm} ({self.algorithm_args})"]
        if self.fine_tune_epochs:
            training.append(f"{self.fine_tune_epochs}-epoch fine-tuning")
        if not self.method.centralized:
            training += self._describe_cohorts()
            if self.unseen_clients:
                training.append(f"{self.clients - self.seen_clients} more unseen")
            training.append(self.describe_split())
        training += [stage for stage in (self.compression, self.robust) if stage != NONE]
        if self.is_private:
            training.append("private")
        if self.attack != NONE:
            training.append(f"under {self.attack}")
        return f"{network} on {Path(self.dataset).name}: {', '.join(training)}"

    def _describe_cohorts(self) -> list[str]:
        among = f"{self.clients_at_work} of {self.seen_clients} clients"
        phrases = [f"{among} a round"]
        if self.is_asynchronous:
            phrases = [f"{among} at work", f"a buffer of {self.cohort_size}"]
        if self.selection != UNIFORM:
            phrases.append(f"selection {self.selection}")
        if self.deadline is not None:
            phrases.append(f"a deadline of {self.deadline:g} s")
        return phrases

    @property
    def is_asynchronous(self) -> bool:
        return is_asynchronous(self)

    @property
    def is_scheduled(self) -> bool:
        """Whether its state has a schedule. Without one, its cohorts follow from the key alone."""
        asked = self.has_clock, self.selection != UNIFORM, self.failure_rate, self.is_asynchronous
        return any(asked)

    @property
    def clients_at_work(self) -> int:
        return (self.concurrency if self.is_asynchronous else None) or self.participants

    @property
    def cohort_size(self) -> int:
        """The number of replies that a round applies, if none is lost."""
        return buffer_size(self) if self.is_asynchronous else self.participants

    @property
    def reads_privately(self) -> bool:
        """Whether what the run publishes may depend on the data only through the noisy sums."""
        return self.is_private and not (self.public_data or self.source.is_public)

    @property
    def has_secret(self) -> bool:
        """Whether the noise and the cohorts follow a secret, and not a seed."""
        return self.reads_privately and self.dp_seed is None

    @property
    def simulates_privacy(self) -> bool:
        """Whether it has an epsilon that is no guarantee for this run's own weights."""
        return self.is_private and (not self.has_secret or self.dp_noise_cohort is not None)


def declared(aspect: str) -> dict[str, Any]:
    """Returns one argument of `option`, such as "check", for each option that has it."""
    return {each.name: each.metadata[aspect] for each in fields(Config) if each.metadata[aspect]}


def options_with(*roles: Role) -> tuple[str, ...]:
    return tuple(name for name, role in declared("role").items() if role in roles)


OPTION_CHECKS = declared("check")
OPTIONS = tuple(OPTION_CHECKS)
LIST_OPTIONS = tuple(each.name for each in fields(Config) if get_origin(each.type) is tuple)
RECORDING_OPTIONS = options_with(Role.RECORDING)
NEUTRAL_OPTIONS = options_with(Role.RECORDING, Role.NEUTRAL)  # These change no round's numbers.
