"""The keyword options that every algorithm takes."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, TypeAlias

import jax
import optax
from jax.sharding import Mesh
from jax.typing import ArrayLike

from fedjax_act.data.augment import Augment
from fedjax_act.errors import InputError, check_choice, check_whole, suggestion
from fedjax_act.federated.aggregation import AGGREGATIONS
from fedjax_act.federated.constraints import Constraints
from fedjax_act.federated.transforms.privacy import Privacy
from fedjax_act.federated.transforms.transform import Aggregator, Attack, Transform, check_kind

# An optax optimiser, or a function from the number of rounds done to one.
ClientOptimizer: TypeAlias = (
    optax.GradientTransformation | Callable[[jax.Array], optax.GradientTransformation]
)
# A learning rate, or a function from the number of rounds done to one.
Rate: TypeAlias = ArrayLike | Callable[[jax.Array], ArrayLike]
_COUNTS = ("batch_size", "epochs")
_OPTIONAL_COUNTS = ("client_chunk", "micro_batch_size", "local_steps")
_STAGES = {
    "transform": Transform,
    "aggregator": Aggregator,
    "server_transform": Transform,
    "attack": Attack,
    "privacy": Privacy,
}


@dataclass(frozen=True, kw_only=True)
class Options:
    """The keywords of `fedavg`, which describes each."""

    batch_size: int
    epochs: int = 1
    augment: Augment | None = None
    constraints: Constraints = field(default_factory=Constraints)
    aggregation: str = "uniform"
    server_optimizer: optax.GradientTransformation | None = None
    keep_momentum: bool = False
    drop_diverged: bool = False
    client_chunk: int | None = None
    micro_batch_size: int | None = None
    mesh: Mesh | None = None
    local_steps: int | None = None
    freeze: Sequence[str] = ()
    fine_tune_epochs: int = 0
    transform: Transform | None = None
    aggregator: Aggregator | None = None
    server_transform: Transform | None = None
    attack: Attack | None = None
    attackers: ArrayLike | Sequence[int] = ()
    privacy: Privacy | None = None

    @property
    def has_stages(self) -> bool:
        return any(getattr(self, name) is not None for name in _STAGES)


def check_options(keywords: Mapping[str, Any]) -> Options:
    known = [each.name for each in fields(Options)]
    for name, value in keywords.items():
        if name not in known:
            raise InputError(f"{name} is not an option.{suggestion(name, known)}")
        if name in _COUNTS or (name in _OPTIONAL_COUNTS and value is not None):
            check_whole(name, value)
        if name in _STAGES and value is not None:
            check_kind(name, value, _STAGES[name])
    options = Options(**keywords)
    check_whole("fine_tune_epochs", options.fine_tune_epochs, least=0)
    if options.local_steps is not None and options.epochs != 1:
        raise InputError("local_steps takes the place of epochs. Give only one of them.")
    if not isinstance(options.mesh, Mesh | None):
        raise InputError(
            f'mesh must be a Mesh, such as jax.sharding.Mesh(jax.devices(), "clients"), '
            f"not {options.mesh!r}."
        )
    freeze = (options.freeze,) if isinstance(options.freeze, str) else options.freeze
    aggregation = check_choice("aggregation", options.aggregation, AGGREGATIONS)
    if (options.attack is not None) != ("attackers" in keywords):
        raise InputError("attack and attackers, the ids of those who make it, go together.")
    check_combination(
        aggregation,
        private=options.privacy is not None,
        robust_rule="an aggregator" if options.aggregator else None,
        forgery="an attack that forges" if options.attack and options.attack.forge else None,
    )
    return replace(options, freeze=freeze, aggregation=aggregation)


def check_supported(rule: str, unsupported: Mapping[str, str], options: Options) -> None:
    """Refuses the stages that a rule has named in `Rule.unsupported`."""
    attack = options.attack or Attack()
    for name, reason in unsupported.items():
        stage = getattr(options, check_choice("a stage in `unsupported`", name, _STAGES))
        spares_uploads = name == "attack" and not (attack.update or attack.forge)
        if stage is not None and not spares_uploads:
            raise InputError(f"{rule} takes no {name}. {reason}")


def check_combination(
    aggregation: str, *, private: bool, robust_rule: str | None, forgery: str | None
) -> None:
    """Refuses stages that do not go together. The last two are the names to use in a message."""
    if aggregation != "uniform" and (private or robust_rule):
        if private:
            reason = "Under privacy no weight or divisor may depend on the clients' sizes"
        else:
            reason = f"Under {robust_rule} each client has one vote, since it could claim any size"
        raise InputError(f"{reason}. So the aggregation must be uniform, and not {aggregation}.")
    if private and robust_rule:
        raise InputError(
            f"Privacy's noise hides one clipped upload in a sum. One upload can move "
            f"{robust_rule} by more, so the guarantee would not hold. Leave one out."
        )
    if private and forgery:
        raise InputError(
            f"Under {forgery}, an honest client's upload is in the attackers' too, beyond its "
            "clip, so privacy's guarantee would not hold. Leave one out."
        )
