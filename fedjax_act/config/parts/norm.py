"""The normalisation, with the options of GroupNorm, FixBN and Population Normalization."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import optax

from fedjax_act.config import checks
from fedjax_act.config.options import AllOptions, Role, Values, choice, option
from fedjax_act.errors import InputError
from fedjax_act.federated.constraints import Constraints, decayed_ascent
from fedjax_act.federated.state import State, on_models
from fedjax_act.nn.models.registry import MODELS, can_choose
from fedjax_act.nn.norms import NORMS, Norm
from fedjax_act.nn.population import FORMS, NOISE_DRAWS, NOISE_MODES, NOISES, PopulationNorm
from fedjax_act.trees import PyTree


def _of_pn(default: float, help: str) -> Any:
    return option(default, checks.not_negative, help, Role.TRACED, acts=_uses_pn)


def _uses_pn(config: AllOptions) -> bool:
    return config.uses_pn


def _is_noisy(config: AllOptions) -> bool:
    return config.norm == "npn" and config.noise_variance > 0


def _usual_form(config: AllOptions) -> str:
    # One image says nothing of the population, so the projected form has nothing to work with.
    return "scaled" if config.uses_pn and config.batch_size == 1 else "projected"


@dataclass(frozen=True, kw_only=True)
class NormOptions:
    HEADING = "Normalisation"

    norm: str | None = choice(
        None,
        NORMS,
        "The normalisation, in place of the model's own",
        acts=lambda config: can_choose("norm", config.model),
        follows=lambda config: MODELS[config.model].own_norm if config.model in MODELS else None,
    )
    gn_groups: int = option(
        4,
        checks.whole(),
        "GroupNorm's number of groups.",
        acts=lambda config: config.norm in ("gn", "gn_ws"),
    )
    fixbn_round: int | None = option(
        None,
        checks.whole(0),
        "The round after which FixBN's statistics freeze. Left out: half of --rounds.",
        Role.TRACED,
        acts=lambda config: config.norm == "fixbn",
    )


@dataclass(frozen=True, kw_only=True)
class PopulationOptions(NormOptions):
    HEADING = "Population Normalization"

    pn_form: str | None = choice(
        None,
        FORMS,
        "How PN learns mu and gamma (left out, projected, or scaled at batch 1)",
        acts=_uses_pn,
        follows=_usual_form,
    )
    pn_weight: float = _of_pn(0.01, "Scales the multipliers' terms in PN's objective.")
    pn_rho: float = _of_pn(0.01, "Scales half of the squared residuals in PN's objective.")
    population_lr: float = option(
        4.0,
        checks.not_negative,
        "The projected form's rate for mu and gamma. It decays with --lr.",
        Role.TRACED,
        acts=lambda config: config.projects,
    )
    multiplier_lr: float = _of_pn(0.01, "The rate at which PN's multipliers ascend.")
    multiplier_decay: float = _of_pn(1.0, "The weight decay of PN's multipliers.")
    noise: str = choice("gaussian", NOISES, "The distribution of NPN's noise", acts=_is_noisy)
    noise_variance: float = option(
        0.1,
        checks.not_negative,
        "The variance of NPN's noise.",
        Role.TRACED,
        acts=lambda config: config.norm == "npn",
    )
    noise_mode: str = choice(
        "multiply", NOISE_MODES, "How NPN's noise acts on mu and gamma", acts=_is_noisy
    )
    noise_draw: str | None = choice(
        None,
        NOISE_DRAWS,
        "What gets its own draw of NPN's noise (left out, each image)",
        acts=_is_noisy,
        follows=lambda config: "image" if config.norm == "npn" else "batch",
    )

    @property
    def uses_pn(self) -> bool:
        return self.norm in ("pn", "npn")

    @property
    def projects(self) -> bool:
        """Whether it has PN in the projected form."""
        return self.uses_pn and self.pn_form == "projected"

    @property
    def needs_whole_batch(self) -> bool:
        """Whether the normalisation would change if a batch were taken in pieces."""
        draws_for_each_image = self.norm == "npn" and self.noise_draw == "image"
        return self.norm in ("bn", "fixbn") or self.projects or draws_for_each_image


def check_norm_options(config: AllOptions) -> None:
    is_cut = config.micro_batch_size is not None and config.micro_batch_size < config.batch_size
    if not (is_cut and config.needs_whole_batch):
        return
    if config.projects:
        name, flag = "PN", "--pn-form"
    elif config.uses_pn:
        name, flag = "each image's draw of noise", "--noise-draw"
    else:
        name, flag = "BatchNorm", "--norm"
    raise InputError(
        f"--micro-batch-size would change {name}, which needs the whole batch. "
        f"Leave it out, or choose another {flag}."
    )


def build_norm(
    config: PopulationOptions, values: Values, rounds_done: jax.Array | None
) -> Norm | None:
    """Returns what makes the model's normalisation layers."""
    if config.uses_pn:
        return partial(
            PopulationNorm,
            form=config.pn_form or PopulationNorm.form,
            noise_variance=values["noise_variance"] if config.norm == "npn" else 0,
            noise=config.noise,
            noise_mode=config.noise_mode,
            noise_draw=config.noise_draw or PopulationNorm.noise_draw,
        )
    norm: Any = NORMS[config.norm or "none"]
    if config.norm in ("gn", "gn_ws"):
        return partial(norm, groups=config.gn_groups)
    if config.norm == "fixbn" and rounds_done is not None:
        return partial(norm, frozen=rounds_done >= values["fixbn_round"])
    return norm


def hold_frozen_statistics(
    config: NormOptions, values: Values, before: State, after: State
) -> State:
    """Undoes a round's change to FixBN's frozen statistics, which noise or an attack may make."""
    if config.norm != "fixbn" or "batch_stats" not in before.variables:
        return after
    frozen = before.round >= values["fixbn_round"]

    def held(variables: PyTree) -> PyTree:
        old, new = before.variables["batch_stats"], variables["batch_stats"]
        return {**variables, "batch_stats": optax.tree.where(frozen, old, new)}

    return on_models(after, held)


def has_frozen_statistics(config: NormOptions, round: int) -> bool:
    """Returns whether batch statistics are frozen in this round, so that nobody sends them."""
    return config.norm == "fixbn" and round > (config.fixbn_round or 0)


def build_constraints(values: Values) -> Constraints:
    ascent = decayed_ascent(values["multiplier_lr"], values["multiplier_decay"])
    return Constraints(weight=values["pn_weight"], rho=values["pn_rho"], optimizer=ascent)
