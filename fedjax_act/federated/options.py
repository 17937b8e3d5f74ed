"""The keyword options that every algorithm takes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Required, TypeAlias, TypedDict

import jax
import optax
from jax.sharding import Mesh
from jax.typing import ArrayLike

from fedjax_act.data.augment import Augment
from fedjax_act.errors import InputError, check_choice, check_whole, suggestion
from fedjax_act.federated.aggregation import AGGREGATIONS
from fedjax_act.federated.constraints import Constraints

# An optax optimiser, or a function from the number of rounds done to one.
ClientOptimizer: TypeAlias = (
    optax.GradientTransformation | Callable[[jax.Array], optax.GradientTransformation]
)
# A learning rate, or a function from the number of rounds done to one.
Rate: TypeAlias = ArrayLike | Callable[[jax.Array], ArrayLike]


class Keywords(TypedDict, total=False):
    """`Options` as a caller gives them. `fedavg` describes each."""

    batch_size: Required[int]
    epochs: int
    augment: Augment | None
    constraints: Constraints
    aggregation: str
    server_optimizer: optax.GradientTransformation | None
    keep_momentum: bool
    drop_diverged: bool
    client_chunk: int | None
    micro_batch_size: int | None
    mesh: Mesh | None
    local_steps: int | None
    freeze: Sequence[str]


@dataclass(frozen=True, kw_only=True)
class Options:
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


def check_options(keywords: Keywords) -> Options:
    for name, value in keywords.items():
        if name not in Keywords.__annotations__:
            raise InputError(
                f"{name} is not an option.{suggestion(name, Keywords.__annotations__)}"
            )
        optional = name in ("client_chunk", "micro_batch_size", "local_steps")
        if (optional and value is not None) or name in ("batch_size", "epochs"):
            check_whole(name, value)
    options = Options(**keywords)
    if options.local_steps is not None and options.epochs != 1:
        raise InputError("local_steps takes the place of epochs. Give only one of them.")
    if not isinstance(options.mesh, Mesh | None):
        raise InputError(
            f'mesh must be a Mesh, such as jax.sharding.Mesh(jax.devices(), "clients"), '
            f"not {options.mesh!r}."
        )
    freeze = (options.freeze,) if isinstance(options.freeze, str) else options.freeze
    return replace(
        options,
        freeze=freeze,
        aggregation=check_choice("aggregation", options.aggregation, AGGREGATIONS),
    )
