"""The rule, with the server's optimiser. A new algorithm is its own file, and a line here."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import optax

from fedjax_act.config import checks
from fedjax_act.config.arguments import Arguments, check_arguments, check_taken, parameters_of
from fedjax_act.config.options import (
    AllOptions,
    Role,
    Values,
    choice,
    choice_or_own,
    flag_of,
    option,
)
from fedjax_act.config.parts.task import TaskOptions
from fedjax_act.config.parts.uploads import NONE
from fedjax_act.config.registry import Entry, Registry
from fedjax_act.config.user_code import UserCode, is_reference
from fedjax_act.data.strata import CLASSES, NUMBERS, TOKENS, LabelKind
from fedjax_act.errors import InputError, check_choice
from fedjax_act.federated.aggregation import AGGREGATIONS
from fedjax_act.federated.algorithms.apfl import APFL
from fedjax_act.federated.algorithms.ditto import Ditto
from fedjax_act.federated.algorithms.fedasync import FedAsync
from fedjax_act.federated.algorithms.fedbabu import FedBABU
from fedjax_act.federated.algorithms.fedbn import FedBN
from fedjax_act.federated.algorithms.fedbuff import FedBuff
from fedjax_act.federated.algorithms.feddyn import FedDyn
from fedjax_act.federated.algorithms.fedex_lora import FedExLoRA
from fedjax_act.federated.algorithms.fedexp import FedExP
from fedjax_act.federated.algorithms.fedlc import FedLC
from fedjax_act.federated.algorithms.fednova import FedNova
from fedjax_act.federated.algorithms.fedopt import server_adam, server_yogi
from fedjax_act.federated.algorithms.fedper import FedPer
from fedjax_act.federated.algorithms.fedproto import FedProto
from fedjax_act.federated.algorithms.fedprox import FedProx
from fedjax_act.federated.algorithms.fedrep import FedRep
from fedjax_act.federated.algorithms.fedsa_lora import FedSALoRA
from fedjax_act.federated.algorithms.fedsam import FedSAM
from fedjax_act.federated.algorithms.ffa_lora import FFALoRA
from fedjax_act.federated.algorithms.lgfedavg import LGFedAvg
from fedjax_act.federated.algorithms.local import Local
from fedjax_act.federated.algorithms.moon import MOON
from fedjax_act.federated.algorithms.perfedavg import PerFedAvg
from fedjax_act.federated.algorithms.pfedme import PFedMe
from fedjax_act.federated.algorithms.qfedavg import QFedAvg
from fedjax_act.federated.algorithms.scaffold import Scaffold
from fedjax_act.federated.rule import Rule
from fedjax_act.nn.models.registry import MODELS, can_choose
from fedjax_act.nn.population import except_population


@dataclass(frozen=True)
class Method:
    """A rule, with the server's optimiser and what else the name implies.

    Attributes:
        rule: Its arguments that no option supplies are those of `--algorithm-args`. A built-in
            rule's are traced if their default is a float.
        server: The server's optimiser, where that is more than a step of `--server-lr`.
        server_lr: The default of `--server-lr`.
        fine_tune_epochs: The default of `--fine-tune-epochs`.
        asynchronous: Whether its rounds end while other jobs run on.
        buffer: The replies that end such a round, if `--buffer` has no say.
        centralized: Whether one client holds all the data.
        keeps_residual: Whether LoRA's variables have a residual for each adapted layer.
        labels: The kinds of labels that it can learn from.
        protocol: Gets a preset, and gives the options that this method changes in it.
        check: Gets a config, and raises if the method cannot work under it.
    """

    rule: Entry = field(default_factory=lambda: Entry(Rule))
    server: Entry | None = None
    server_lr: float = 1.0
    fine_tune_epochs: int = 0
    asynchronous: bool = False
    buffer: int | None = None
    centralized: bool = False
    keeps_residual: bool = False
    labels: tuple[LabelKind, ...] = (CLASSES, NUMBERS, TOKENS)
    protocol: Callable[[AllOptions], dict[str, Any]] = lambda preset: {}
    check: Callable[[AllOptions], None] = lambda config: None

    @property
    def options(self) -> dict[str, str]:
        return self.rule.options | (self.server.options if self.server else {})

    @cached_property
    def parameters(self) -> dict[str, inspect.Parameter]:
        """What `--algorithm-args` may give."""
        everything = parameters_of(self.rule.factory)
        return {name: each for name, each in everything.items() if name not in self.rule.options}

    @property
    def traced(self) -> list[str]:
        return [name for name, each in self.parameters.items() if isinstance(each.default, float)]

    def build_rule(self, values: Values) -> Rule:
        return self.rule.build(values, **values["algorithm_args"])

    def build_server_optimizer(self, values: Values, has_pn: bool) -> optax.GradientTransformation:
        if self.server is None:
            return optax.sgd(values["server_lr"])
        optimizer = self.server.build(values, values["server_lr"])
        # PN's mu and gamma follow statistics, which momentum would overshoot.
        return except_population(optimizer, optax.sgd(1.0)) if has_pn else optimizer

    def as_options(self, given: dict[str, Any]) -> dict[str, Any]:
        """Returns `given` with each argument that has a flag, as FedProx's mu has, as that flag."""
        options = dict(given)
        arguments = dict(given.get("algorithm_args", {}))
        for name in arguments.keys() & self.rule.options.keys():
            own_option, value = self.rule.options[name], arguments.pop(name)
            if options.setdefault(own_option, value) != value:
                raise InputError(
                    f"{flag_of(own_option)} and --algorithm-args both set {name}. Keep one."
                )
        return options | {"algorithm_args": arguments}


def _one_epoch_a_round(preset: AllOptions) -> dict[str, Any]:
    return {"local_epochs": 1, "lr_milestones": (100, 150) if preset.lr_milestones else ()}


def _whole_server_step(preset: AllOptions) -> dict[str, Any]:
    """The released code shrinks FedAvg's step, and not FedProx's. Others set their own length."""
    return {"aggregation": "uniform"} if preset.aggregation == "population" else {}


def _needs_a_norm(config: AllOptions) -> None:
    problem = (
        f"--algorithm={config.algorithm} keeps the normalisation layers on the clients, and "
        f"{config.model} has none{' to choose' if config.model == 'bert' else ''}."
    )
    if not can_choose("norm", config.model):
        other = "transformer" if MODELS[config.model].reads_text else "mlp with --norm=bn"
        raise InputError(f"{problem} Use --model={other}.")
    # A user's model may have layers of its own, which FedBN looks for itself.
    if config.norm == "none" and config.model in MODELS:
        raise InputError(f"{problem} Add one, such as --norm=bn.")


def _can_weigh_steps(config: AllOptions) -> None:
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


def _needs_classification(config: AllOptions) -> None:
    if config.task != TaskOptions.task:
        raise InputError(
            f"--algorithm={config.algorithm} trains on its own form of the cross-entropy, so it "
            f"would ignore the loss of --task={config.task}. Leave one out."
        )


def _sends_prototypes(config: AllOptions) -> None:
    # The other stages are refused by the trial round, which has no privacy.
    if config.is_private:
        raise InputError(
            f"--algorithm=fedproto cannot be private. {FedProto.unsupported['privacy']}"
        )


def _needs_adapters(config: AllOptions) -> None:
    if not config.lora:
        raise InputError(
            f"--algorithm={config.algorithm} needs adapters. Add --lora=8, their rank."
        )


def _can_be_exact(config: AllOptions) -> None:
    _needs_adapters(config)
    if config.is_private:
        raise InputError(
            f"--algorithm=fedex-lora cannot be private. {FedExLoRA.unsupported['privacy']}"
        )
    if config.server_lr not in (None, 1) or config.freeze or config.aggregation == "population":
        raise InputError(
            "--algorithm=fedex-lora gives the server the exact mean of its clients' models. Leave "
            "out --server-lr, --freeze and --aggregation=population."
        )


def _adaptive(papers: Callable[..., Any], corrected: Callable[..., Any]) -> Method:
    def make(rate: Any, *, corrects: bool, **moments: Any) -> optax.GradientTransformation:
        return (corrected if corrects else papers)(rate, **moments)

    moments = {"b1": "server_momentum", "b2": "server_beta2", "eps": "server_epsilon"}
    return Method(server=Entry(make, corrects="server_bias_correction", **moments), server_lr=0.01)


ALGORITHMS = Registry(
    "algorithm",
    {
        "fedavg": Method(),
        "fedprox": Method(Entry(FedProx, mu="prox_mu"), protocol=_whole_server_step),
        "centralized": Method(centralized=True, protocol=_one_epoch_a_round),
        "fedavgm": Method(server=Entry(optax.sgd, momentum="server_momentum")),
        "fedadam": _adaptive(server_adam, optax.adam),
        "fedyogi": _adaptive(server_yogi, optax.yogi),
        "scaffold": Method(Entry(Scaffold)),
        "fednova": Method(Entry(FedNova, momentum="momentum"), check=_can_weigh_steps),
        "fedbn": Method(Entry(FedBN, upload_personal="upload_personal"), check=_needs_a_norm),
        "feddyn": Method(Entry(FedDyn), protocol=_whole_server_step),
        "fedsam": Method(Entry(FedSAM)),
        "fedlc": Method(Entry(FedLC), check=_needs_classification),
        "fedper": Method(Entry(FedPer, upload_personal="upload_personal")),
        "fedexp": Method(Entry(FedExP), protocol=_whole_server_step),
        "qfedavg": Method(Entry(QFedAvg)),
        "moon": Method(Entry(MOON), labels=(CLASSES, NUMBERS)),
        "local": Method(Entry(Local)),
        "ditto": Method(Entry(Ditto)),
        "fedrep": Method(Entry(FedRep, upload_personal="upload_personal")),
        "fedbabu": Method(Entry(FedBABU), fine_tune_epochs=5),
        "pfedme": Method(Entry(PFedMe)),
        "perfedavg": Method(Entry(PerFedAvg)),
        "apfl": Method(Entry(APFL)),
        "lgfedavg": Method(Entry(LGFedAvg, upload_personal="upload_personal")),
        "fedproto": Method(Entry(FedProto), check=_sends_prototypes, labels=(CLASSES,)),
        "fedbuff": Method(Entry(FedBuff), asynchronous=True, protocol=_whole_server_step),
        "fedasync": Method(
            Entry(FedAsync, mu="prox_mu"), asynchronous=True, buffer=1, protocol=_whole_server_step
        ),
        "ffa-lora": Method(Entry(FFALoRA), check=_needs_adapters),
        "fedex-lora": Method(
            Entry(FedExLoRA), keeps_residual=True, check=_can_be_exact, protocol=_whole_server_step
        ),
        "fedsa-lora": Method(
            Entry(FedSALoRA, upload_personal="upload_personal"), check=_needs_adapters
        ),
    },
)
_USERS = Method()  # A user's rule has all else in common with FedAvg.


def _describe_arguments() -> str:
    described = [
        f"{name} {each.name}={each.default}"
        for name, method in ALGORITHMS.items()
        for each in method.parameters.values()
        if each.default is not None  # Such an argument is a function, which no flag can give.
    ]
    return f"The rule's arguments, as NAME=VALUE. The defaults: {', '.join(described)}."


@dataclass(frozen=True, kw_only=True)
class RuleOptions:
    HEADING = "Algorithm"

    algorithm: str = choice_or_own("fedavg", ALGORITHMS, "The algorithm")
    algorithm_args: Arguments = option(Arguments(), check_arguments, _describe_arguments())
    prox_mu: float = ALGORITHMS.option(
        "prox_mu", 0.01, checks.not_negative, "The pull toward the server's model", Role.TRACED
    )
    aggregation: str = choice(
        "uniform",
        AGGREGATIONS,
        "How the clients' updates are weighted",
        acts=lambda config: not config.method.centralized,
    )
    server_lr: float | None = option(
        None,
        checks.positive,
        "The server's rate. Left out: 0.01 for fedadam and fedyogi, else 1, which is the mean.",
        Role.TRACED,
        follows=lambda config: config.method.server_lr,
    )
    server_momentum: float = ALGORITHMS.option(
        "server_momentum", 0.9, checks.below_one, "The server's momentum", Role.TRACED
    )
    server_beta2: float = ALGORITHMS.option(
        "server_beta2", 0.99, checks.below_one, "The second moment's decay", Role.TRACED
    )
    server_epsilon: float = ALGORITHMS.option(
        "server_epsilon", 1e-3, checks.positive, "The adaptivity, tau in the paper", Role.TRACED
    )
    server_bias_correction: bool = ALGORITHMS.option(
        "server_bias_correction", False, checks.switch, "Correct the moments' bias, as optax does"
    )
    upload_personal: bool = ALGORITHMS.option(
        "upload_personal", False, checks.switch, "Send the personal layers too, to be averaged"
    )
    fine_tune_epochs: int | None = option(
        None,
        checks.whole(0),
        "Before a test, each client trains a copy for so long. Left out: 5 for fedbabu, else 0.",
        follows=lambda config: config.method.fine_tune_epochs,
    )
    fine_tune_lr: float | None = option(
        None,
        checks.positive,
        "The rate at which clients adapt before a test. Left out: --lr, without its schedule.",
        Role.TRACED,
        acts=lambda config: (
            config.fine_tune_epochs or config.unseen_clients or is_reference(config.algorithm)
        ),
    )
    drop_diverged: bool = option(
        False,
        checks.switch,
        "Leave out clients that are not finite, instead of ending the run.",
        acts=lambda config: not config.is_private and config.robust == NONE,  # Those always do.
    )

    @property
    def method(self) -> Method:
        return method_of(self.algorithm)


def method_of(algorithm: str) -> Method:
    """Returns what is known of an algorithm without importing a user's code."""
    if is_reference(algorithm):
        return _USERS
    return ALGORITHMS[check_choice("--algorithm", algorithm, ALGORITHMS)]


def check_rule_options(config: RuleOptions) -> None:
    method = config.method
    method.check(config)
    if config.algorithm_args and config.algorithm in ALGORITHMS:
        check_taken("--algorithm-args", config.algorithm_args, method.parameters, config.algorithm)
        try:
            method.build_rule(vars(config))
        except InputError as error:
            raise InputError(f"--algorithm-args: {error}") from None


def resolve_method(config: RuleOptions, code: UserCode) -> Method:
    if config.algorithm in ALGORITHMS:
        return ALGORITHMS[config.algorithm]
    parameters = code.parameters("algorithm", config.algorithm)
    check_taken("--algorithm-args", config.algorithm_args, parameters, config.algorithm)

    def make(**arguments: Any) -> Rule:
        return code.make("algorithm", config.algorithm, arguments, Rule, "fedjax_act.Rule")

    return Method(Entry(make))
