"""The attacks, robust rules, compression and privacy that options name, and which go together."""

import math
from dataclasses import replace
from typing import Any

from fedjax_act.config import checks
from fedjax_act.config.arguments import parameters_of
from fedjax_act.config.registry import Entry
from fedjax_act.config.user_code import UserCode, blamed_on, is_reference
from fedjax_act.errors import InputError, check_choice
from fedjax_act.federated.accounting import epsilon_spent, noise_for_budget
from fedjax_act.federated.transforms import attacks, compression, robust
from fedjax_act.federated.transforms.privacy import Privacy, clip
from fedjax_act.federated.transforms.transform import Aggregator, Attack, Transform, chain

NONE = "none"
_LARGEST_USUAL_DELTA = 1e-5
# The deviation that all rounds' noise may add to a weight. It is about a first weight's own, and
# four times as much makes networks blow up.
_BEARABLE_NOISE = 0.05
_OUTNUMBERED = 1e-4  # the chance that a round has more attackers than its robust rule expects
_SCALED, _COUNTED = {"scale": "attack_scale"}, {"attackers": "robust_attackers"}
ATTACKS = {
    NONE: Entry(lambda: None),
    "sign-flip": Entry(attacks.sign_flip, **_SCALED),
    "label-flip": Entry(attacks.label_flip),
    "noise": Entry(attacks.noise_attack, **_SCALED),
    "alie": Entry(attacks.alie, **_SCALED),
    "mimic": Entry(attacks.mimic),
}
ROBUST_RULES = {
    NONE: Entry(lambda: None),
    "median": Entry(robust.median),
    "trimmed-mean": Entry(robust.trimmed_mean, **_COUNTED),
    "krum": Entry(robust.krum, **_COUNTED),
    "multi-krum": Entry(robust.multi_krum, **_COUNTED),
    "geometric-median": Entry(robust.geometric_median),
    "centered-clip": Entry(robust.centered_clip, radius="robust_radius"),
}
# Each with the rule for the number after its colon, and an example of that.
_COMPRESSORS: dict[str, tuple[Any, Any, Any]] = {
    NONE: (lambda: None, None, None),
    "top-k": (compression.top_k, checks.fraction, 0.01),
    "quantize": (compression.quantize, checks.whole(most=16), 4),
    "sign": (compression.sign, None, None),
}


def check_compression(flag: str, value: Any) -> str:
    if isinstance(value, str) and is_reference(value):
        return checks.named_or_imported(())(flag, value)
    word, _, number = str(value).partition(":")
    _, check, example = _COMPRESSORS[name := check_choice(flag, word, _COMPRESSORS)]
    if check is None:
        if number:
            raise InputError(f"{flag}={name} takes no number.")
        return name
    try:
        return f"{name}:{check(f'The number in {flag}={name}:{example}', type(example)(number))}"
    except InputError:
        raise
    except ValueError:
        raise InputError(f"{flag} must be as in {flag}={name}:{example}, not {value!r}.") from None


def attacker_count(config: Any) -> int:
    usual = max(1, config.clients // 10) if config.attackers is None else config.attackers
    return 0 if config.attack == NONE else usual


def expected_attackers(config: Any) -> int:
    """Returns a number that hardly any cohort exceeds, or else the most that the rule can take.

    One attacker too many in a single round can undo all training, so their mean number won't do.
    """
    attackers, cohort = attacker_count(config), config.cohort_size
    if not attackers:
        return max(1, cohort // 10)
    from scipy.stats import hypergeom  # Slow to import.

    bound = int(hypergeom.isf(_OUTNUMBERED, config.clients, attackers, cohort))
    uploads = math.ceil(cohort / config.bucket_size)
    most = (uploads - (1 if config.robust == "trimmed-mean" else 3)) // 2
    # A rule that cannot even take the mean number is refused, for that number.
    return max(min(bound, most), math.ceil(attackers * cohort / config.clients))


def build_stages(
    config: Any, values: dict[str, Any], classes: int, code: UserCode
) -> dict[str, Any]:
    """As `fedavg`'s options. `values` holds the run's options, with the traced ones."""
    stages: dict[str, Any] = {"aggregator": _aggregator(config, values, code)}
    if config.attack != NONE:
        stages |= {"attack": _attack(config, values, classes, code)}
        stages |= {"attackers": values["attacker_ids"]}
    transforms = [_compressor(config, code)] if config.compression != NONE else []
    if config.dp_noise:
        stages["privacy"] = Privacy(
            clip=values["dp_clip"],
            noise=values["dp_noise"],
            cohort=config.cohort_size,
            clients=config.clients,
            noise_cohort=config.dp_noise_cohort,
        )
    elif config.dp_clip:
        transforms.append(clip(values["dp_clip"]))
    return stages | {"transform": chain(*transforms) if transforms else None}


def settle_stages(config: Any, classes: int, code: UserCode) -> Any:
    """With the noise that the budget allows. Refuses what is undefined, or would not be private."""
    if attacker_count(config) >= config.clients:
        raise InputError(
            f"--attack needs fewer --attackers than the {config.clients:,} clients, and has "
            f"{attacker_count(config):,}."
        )
    if config.aggregation != "uniform" and (config.is_private or config.robust != NONE):
        reason = "Under --robust each client has one vote, since an attacker could claim any size"
        if config.is_private:
            reason = "Under privacy no weight or divisor may depend on the clients' sizes"
        raise InputError(
            f"{reason}, and --aggregation is {config.aggregation}. Add --aggregation=uniform."
        )
    config = replace(config, dp_delta=config.dp_delta or usual_delta(config))
    if not config.is_private:
        return config
    if config.robust != NONE:
        raise InputError(
            f"Privacy's noise hides one clipped upload in a sum. One upload can move "
            f"--robust={config.robust} by more, so the guarantee would not hold. Leave one out."
        )
    if config.attack != NONE and _attack(config, vars(config), classes, code).forge:
        raise InputError(
            f"--attack={config.attack} puts an honest client's upload into the attackers' too, "
            "beyond its clip, so privacy's guarantee would not hold. Leave one out."
        )
    config = _settle_noise(config)
    return replace(config, dp_clip=config.dp_clip or usual_clip(config))


def usual_clip(config: Any) -> float:
    """Returns the default of `--dp-clip` under a budget. The noise grows with the clip."""
    drift = config.dp_noise * math.sqrt(config.rounds) / account_of(config)["cohort"]
    return min(1.0, float(f"{_BEARABLE_NOISE / drift:.2g}"))


def usual_delta(config: Any) -> float:
    """Returns the default of `--dp-delta`. At 1 / population, one client's data may leak whole."""
    if not config.is_private:
        return _LARGEST_USUAL_DELTA
    tenth = float(f"{0.1 / account_of(config)['clients']:.3g}")
    return max(1e-10, min(_LARGEST_USUAL_DELTA, tenth))


def account_of(config: Any) -> dict[str, Any]:
    """The federation whose privacy is accounted for, as `epsilon_spent` takes it."""
    clients = config.dp_noise_cohort and config.dp_population
    cohort = config.dp_noise_cohort or config.cohort_size
    return {"delta": config.dp_delta, "clients": clients or config.clients, "cohort": cohort}


def epsilon_after(config: Any, rounds: int) -> float:
    return epsilon_spent(config.dp_noise, rounds=rounds, **account_of(config))


def describe_account(config: Any) -> str:
    account = account_of(config)
    cohorts = f"Poisson cohorts of {account['cohort']:,} from {account['clients']:,} clients"
    if config.dp_noise_cohort:
        return f"simulated: the noise of {cohorts}, though {config.cohort_size:,} train"
    if account["cohort"] == account["clients"]:
        cohorts = "all clients in each round"
    if config.simulates_privacy:
        return f"simulated, since the noise follows a known seed: {cohorts}"
    if not (config.has_natural_clients or config.has_split_file):
        cohorts += ", as the run dealt them out"
    return f"for the weights and the export alone, and not the rest of the folder: {cohorts}"


def _settle_noise(config: Any) -> Any:
    account = account_of(config)
    if not config.cohort_size <= account["cohort"] <= account["clients"]:
        raise InputError(
            f"--dp-noise-cohort must be from the {config.cohort_size:,} clients that train in a "
            f"round to --dp-population, which is {account['clients']:,}."
        )
    if config.dp_noise is None:
        with blamed_on("--dp-epsilon", f"{config.dp_epsilon:g}"):
            noise = noise_for_budget(config.dp_epsilon, rounds=config.rounds, **account)
        return replace(config, dp_noise=noise)
    spent = epsilon_after(config, config.rounds)
    if spent > (config.dp_epsilon or math.inf) * (1 + 1e-6):
        raise InputError(
            f"With this run's noise of {config.dp_noise:g}, {config.rounds:,} rounds would spend "
            f"an epsilon of {spent:.4g}, and its budget is {config.dp_epsilon:g}. To spend that, "
            f"add --dp-epsilon={math.ceil(100 * min(spent, 1e9)) / 100:g}."
        )
    return config


def _attack(config: Any, values: dict[str, Any], classes: int, code: UserCode) -> Attack:
    if is_reference(config.attack):
        return code.stage("attack", config.attack, Attack, classes=classes)
    entry = ATTACKS[config.attack]
    offered = {"classes": classes} if "classes" in parameters_of(entry.factory) else {}
    return entry.build(values, **offered)


def _aggregator(config: Any, values: dict[str, Any], code: UserCode) -> Aggregator | None:
    if is_reference(config.robust):
        aggregator = code.stage("robust", config.robust, Aggregator)
    else:
        entry = ROBUST_RULES[config.robust]
        if "attackers" in entry.options and config.robust_attackers is None:
            values = values | {"robust_attackers": expected_attackers(config)}
        aggregator = entry.build(values)
    if aggregator is None or config.bucket_size == 1:
        return aggregator
    return robust.bucketed(aggregator, config.bucket_size)


def _compressor(config: Any, code: UserCode) -> Transform:
    if is_reference(config.compression):
        transform = code.stage("compression", config.compression, Transform)
    else:
        name, _, number = config.compression.partition(":")
        make, _, example = _COMPRESSORS[name]
        transform = make(type(example)(number)) if number else make()
    return compression.error_feedback(transform) if config.error_feedback else transform
