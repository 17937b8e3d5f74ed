"""The stages between a client's reply and the server's step: attack, compression, robust rule."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from fedjax_act.config import checks
from fedjax_act.config.options import AllOptions, Role, Values, choice_or_own, option
from fedjax_act.config.parts.privacy import build_privacy
from fedjax_act.config.registry import Entry, Registry
from fedjax_act.config.user_code import UserCode, is_reference
from fedjax_act.errors import InputError, check_choice
from fedjax_act.federated.forgery import NEEDS_A_WHOLE_ROUND
from fedjax_act.federated.keywords import check_combination
from fedjax_act.federated.transforms import attacks, compression, robust
from fedjax_act.federated.transforms.privacy import clip
from fedjax_act.federated.transforms.transform import Aggregator, Attack, Transform, chain

NONE = "none"
_OUTNUMBERED = 1e-4  # the chance that a round has more attackers than its robust rule expects
ATTACKS = Registry(
    "attack",
    {
        NONE: Entry(lambda: None),
        "sign-flip": Entry(attacks.sign_flip, scale="attack_scale"),
        "label-flip": Entry(attacks.label_flip),
        "noise": Entry(attacks.noise_attack, scale="attack_scale"),
        "alie": Entry(attacks.alie, scale="attack_scale"),
        "mimic": Entry(attacks.mimic),
    },
)
ROBUST_RULES = Registry(
    "robust",
    {
        NONE: Entry(lambda: None),
        "median": Entry(robust.median),
        "trimmed-mean": Entry(robust.trimmed_mean, attackers="robust_attackers"),
        "krum": Entry(robust.krum, attackers="robust_attackers"),
        "multi-krum": Entry(robust.multi_krum, attackers="robust_attackers"),
        "geometric-median": Entry(robust.geometric_median),
        "centered-clip": Entry(robust.centered_clip, radius="robust_radius"),
    },
)


class _Compressor(NamedTuple):
    """A compressor that `--compression` names, as NAME or as NAME:NUMBER."""

    make: Callable[..., Transform | None]
    check: checks.Check | None = None  # of its number, if it takes one
    example: Any = None  # of its number, which has the same type


_COMPRESSORS = {
    NONE: _Compressor(lambda: None),
    "top-k": _Compressor(compression.top_k, checks.fraction, 0.01),
    "quantize": _Compressor(compression.quantize, checks.whole(most=16), 4),
    "sign": _Compressor(compression.sign),
}


def _check_compression(flag: str, value: Any) -> str:
    if isinstance(value, str) and is_reference(value):
        return checks.named_or_imported(())(flag, value)
    word, _, digits = str(value).partition(":")
    name = check_choice(flag, word, _COMPRESSORS)
    _, check, example = _COMPRESSORS[name]
    if check is None:
        if digits:
            raise InputError(f"{flag}={name} takes no number.")
        return name
    try:
        number = type(example)(digits)
    except ValueError:
        raise InputError(f"{flag} must be as in {flag}={name}:{example}, not {value!r}.") from None
    return f"{name}:{check(f'The number in {flag}={name}:{example}', number)}"


@dataclass(frozen=True, kw_only=True)
class StageOptions:
    HEADING = "Attacks, robust rules and compression"

    attack: str = choice_or_own(NONE, ATTACKS, "What attackers do")
    attackers: int | None = option(
        None,
        checks.whole(0),
        "How many of the clients attack. Left out: a tenth.",
        acts=lambda config: config.attack != NONE,
    )
    attack_scale: float | None = ATTACKS.option(
        "attack_scale", None, checks.positive, "The attack's strength, if not its own", Role.TRACED
    )
    robust: str = choice_or_own(NONE, ROBUST_RULES, "What takes the place of the server's mean")
    robust_attackers: int | None = ROBUST_RULES.option(
        "robust_attackers",
        None,
        checks.whole(0),
        "The attackers to expect in a round (left out, as many as a cohort is likely to hold)",
    )
    robust_radius: float | None = ROBUST_RULES.option(
        "robust_radius",
        None,
        checks.positive,
        "The radius of the clip around the centre (left out, the median distance)",
        Role.TRACED,
    )
    bucket_size: int = option(
        1,
        checks.whole(),
        "How many uploads are averaged into one before --robust sees them.",
        acts=lambda config: config.robust != NONE,
    )
    compression: str = option(
        NONE,
        _check_compression,
        "How uploads are compressed: none, sign, top-k:SHARE, quantize:BITS, or your own as "
        "module:attribute.",
    )
    error_feedback: bool = option(
        False,
        checks.switch,
        "Clients add what compression left out to their next update.",
        acts=lambda config: config.compression != NONE,
    )


@dataclass(frozen=True)
class Stages:
    """A run's stages, before they have the values that are traced."""

    config: AllOptions
    attack: Entry
    robust_rule: Entry
    compressor: Entry

    def build(self, values: Values) -> dict[str, Any]:
        """Returns the stages as options of `federate`."""
        privacy = build_privacy(self.config, values)
        transforms = self._compression(values)
        if self.config.dp_clip and privacy is None:
            transforms.append(clip(values["dp_clip"]))
        options = {
            "transform": chain(*transforms) if transforms else None,
            "privacy": privacy,
            "aggregator": self._aggregator(values),
        }
        attack = self.attack.build(values)
        if attack is not None:
            options |= {"attack": attack, "attackers": values["attacker_ids"]}
        return options

    def check(self) -> None:
        """Refuses stages that are undefined together, or that would not be private."""
        config = self.config
        if attacker_count(config) >= config.seen_clients:
            raise InputError(
                f"--attack needs fewer --attackers than the {config.seen_clients:,} clients, "
                f"and has {attacker_count(config):,}."
            )
        attack = self.attack.build(vars(config))
        if attack and attack.forge and config.is_asynchronous:
            raise InputError(f"--attack={config.attack}: {NEEDS_A_WHOLE_ROUND}")
        check_combination(
            config.aggregation,
            private=config.is_private,
            robust_rule=None if config.robust == NONE else f"--robust={config.robust}",
            forgery=f"--attack={config.attack}" if attack and attack.forge else None,
        )

    def _compression(self, values: Values) -> list[Transform]:
        compressor = self.compressor.build(values)
        if compressor is None:
            return []
        if self.config.error_feedback:
            return [compression.error_feedback(compressor)]
        return [compressor]

    def _aggregator(self, values: Values) -> Aggregator | None:
        if "attackers" in self.robust_rule.options and self.config.robust_attackers is None:
            values = {**values, "robust_attackers": expected_attackers(self.config)}
        aggregator = self.robust_rule.build(values)
        if aggregator is None or self.config.bucket_size == 1:
            return aggregator
        return robust.bucketed(aggregator, self.config.bucket_size)


def resolve_stages(config: StageOptions, classes: int, code: UserCode) -> Stages:
    return Stages(
        config,
        attack=code.entry(ATTACKS, config.attack, Attack, classes=classes),
        robust_rule=code.entry(ROBUST_RULES, config.robust, Aggregator),
        compressor=_resolve_compressor(config.compression, code),
    )


def attacker_count(config: AllOptions) -> int:
    if config.attack == NONE:
        return 0
    return max(1, config.seen_clients // 10) if config.attackers is None else config.attackers


def expected_attackers(config: AllOptions) -> int:
    """Returns a number that hardly any cohort exceeds, or else the most that the rule can take.

    One attacker too many in a single round can undo all training, so their mean number won't do.
    """
    attackers, cohort = attacker_count(config), config.cohort_size
    if not attackers:
        return max(1, cohort // 10)
    from scipy.stats import hypergeom  # Slow to import.

    bound = int(hypergeom.isf(_OUTNUMBERED, config.seen_clients, attackers, cohort))
    uploads = math.ceil(cohort / config.bucket_size)
    most = (uploads - (1 if config.robust == "trimmed-mean" else 3)) // 2
    # A rule that cannot even take the mean number is refused, for that number.
    return max(min(bound, most), math.ceil(attackers * cohort / config.seen_clients))


def _resolve_compressor(name: str, code: UserCode) -> Entry:
    if is_reference(name):
        return code.entry(Registry("compression", {}), name, Transform)
    word, _, digits = name.partition(":")
    make, _, example = _COMPRESSORS[word]
    return Entry(partial(make, type(example)(digits)) if digits else make)
