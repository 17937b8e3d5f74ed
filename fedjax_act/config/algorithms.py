"""The algorithms that `--algorithm` names. A new one is its own file, and a line here."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import optax

from fedjax_act.config.arguments import parameters_of
from fedjax_act.config.registry import Entry
from fedjax_act.config.user_code import is_reference
from fedjax_act.errors import InputError, check_choice
from fedjax_act.federated.algorithms.fedbn import FedBN
from fedjax_act.federated.algorithms.feddyn import FedDyn
from fedjax_act.federated.algorithms.fedexp import FedExP
from fedjax_act.federated.algorithms.fedlc import FedLC
from fedjax_act.federated.algorithms.fednova import FedNova
from fedjax_act.federated.algorithms.fedopt import server_adam, server_yogi
from fedjax_act.federated.algorithms.fedper import FedPer
from fedjax_act.federated.algorithms.fedprox import FedProx
from fedjax_act.federated.algorithms.fedsam import FedSAM
from fedjax_act.federated.algorithms.qfedavg import QFedAvg
from fedjax_act.federated.algorithms.scaffold import Scaffold
from fedjax_act.federated.rule import Rule


@dataclass(frozen=True)
class Method:
    """A rule, with the server's optimiser and what else the name implies.

    Attributes:
        rule: Its arguments that no option supplies are those of `--algorithm-args`. Those whose
            default is a float are traced.
        server: The server's optimiser, where that is more than a step of `--server-lr`.
        server_lr: The default of `--server-lr`.
        centralized: Whether one client holds all the data.
        protocol: Gets a preset, and gives the options that this method changes in it.
        check: Gets a config, and raises if the method cannot work under it.
    """

    rule: Entry = field(default_factory=lambda: Entry(Rule))
    server: Entry | None = None
    server_lr: float = 1.0
    centralized: bool = False
    protocol: Callable[[Any], dict[str, Any]] = lambda preset: {}
    check: Callable[[Any], None] = lambda config: None

    @property
    def options(self) -> dict[str, str]:
        return self.rule.options | (self.server.options if self.server else {})

    @cached_property
    def parameters(self) -> dict[str, inspect.Parameter]:
        everything = parameters_of(self.rule.factory)
        return {name: each for name, each in everything.items() if name not in self.rule.options}

    @property
    def traced(self) -> list[str]:
        return [name for name, each in self.parameters.items() if isinstance(each.default, float)]


def _one_epoch_a_round(preset: Any) -> dict[str, Any]:
    return {"local_epochs": 1, "lr_milestones": (100, 150) if preset.lr_milestones else ()}


def _whole_server_step(preset: Any) -> dict[str, Any]:
    """The released code shrinks FedAvg's step, and not FedProx's. Others set their own length."""
    return {"aggregation": "uniform"} if preset.aggregation == "population" else {}


def _needs_a_norm(config: Any) -> None:
    # A user's model may have layers of its own, which FedBN looks for itself.
    if config.norm == "none" and not is_reference(config.model):
        raise InputError(
            f"--algorithm={config.algorithm} keeps the normalisation layers on the clients, and "
            f"{config.model} has none. Add one, such as --norm=bn."
        )


def _can_weigh_steps(config: Any) -> None:
    start = f"--algorithm={config.algorithm} weighs a client's steps as"
    if config.keep_momentum:
        raise InputError(f"{start} if its momentum started at 0. Add --no-keep-momentum.")
    if config.optimizer != "sgd":
        raise InputError(f"{start} those of SGD. Use --optimizer=sgd.")
    if config.is_private and not config.lenient:
        raise InputError(
            f"{start} a number that would use up privacy's clip, so it would not learn. Use "
            "--algorithm=fedavg with --local-steps, which gives all clients the same weight."
        )


def _adaptive(papers: Callable[..., Any], corrected: Callable[..., Any]) -> Method:
    def make(rate: Any, *, corrects: bool, **moments: Any) -> optax.GradientTransformation:
        return (corrected if corrects else papers)(rate, **moments)

    moments = {"b1": "server_momentum", "b2": "server_beta2", "eps": "server_epsilon"}
    return Method(server=Entry(make, corrects="server_bias_correction", **moments), server_lr=0.01)


ALGORITHMS = {
    "fedavg": Method(),
    "fedprox": Method(Entry(FedProx, mu="prox_mu"), protocol=_whole_server_step),
    "centralized": Method(centralized=True, protocol=_one_epoch_a_round),
    "fedavgm": Method(server=Entry(optax.sgd, momentum="server_momentum")),
    "fedadam": _adaptive(server_adam, optax.adam),
    "fedyogi": _adaptive(server_yogi, optax.yogi),
    "scaffold": Method(Entry(Scaffold)),
    "fednova": Method(Entry(FedNova, momentum="momentum"), check=_can_weigh_steps),
    "fedbn": Method(Entry(FedBN), check=_needs_a_norm),
    "feddyn": Method(Entry(FedDyn), protocol=_whole_server_step),
    "fedsam": Method(Entry(FedSAM)),
    "fedlc": Method(Entry(FedLC)),
    "fedper": Method(Entry(FedPer)),
    "fedexp": Method(Entry(FedExP), protocol=_whole_server_step),
    "qfedavg": Method(Entry(QFedAvg)),
}
_USERS = Method()


def method_of(algorithm: str) -> Method:
    """A user's rule, as `module:attribute`, has all else in common with FedAvg."""
    if is_reference(algorithm):
        return _USERS
    return ALGORITHMS[check_choice("--algorithm", algorithm, ALGORITHMS)]
