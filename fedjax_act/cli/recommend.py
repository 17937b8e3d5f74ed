"""The `recommend` command: the paper's guideline, and then a tuned sweep with its report."""

import hashlib
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from fedjax_act.advice.federation import describe_clients, matching_alpha
from fedjax_act.advice.guideline import advise
from fedjax_act.cli.flags import parse_flags
from fedjax_act.cli.report import report
from fedjax_act.cli.tables import show_tables
from fedjax_act.config import checks
from fedjax_act.config.config import OPTIONS, Config
from fedjax_act.config.options import option
from fedjax_act.config.parts.data import load_data
from fedjax_act.config.presets import DEFAULT_PRESET
from fedjax_act.config.user_code import UserCode
from fedjax_act.data.sources.registry import NAMED_DATASETS
from fedjax_act.errors import InputError
from fedjax_act.nn.activations import ACTIVATIONS
from fedjax_act.nn.models.registry import MODELS, can_choose
from fedjax_act.nn.norms import NORMS
from fedjax_act.report.axes import describe
from fedjax_act.report.published import is_published_score
from fedjax_act.sweep.grid import STARTS
from fedjax_act.sweep.launch import launch_sweep, troubles
from fedjax_act.sweep.outcomes import ENDED
from fedjax_act.training import exit_codes
from fedjax_act.training.callbacks import Callback, Progress
from fedjax_act.training.experiment import Experiment, build_experiment
from fedjax_act.training.progress import Messages, say
from fedjax_act.training.request import Flags, make_request

_DESCRIPTION = (
    "Which activation suits a federation: the paper's guideline and its nearest results. On your "
    "own data, it also tunes and trains the candidates, and writes a report. Options that are "
    "left out are those of --preset=clipped."
)
_USUAL_ACTS = ("hardtanh", "tanh", "relu", "gelu")
_RATE_FACTORS = (0.3, 1, 3, 10)
_FEW_CLIENTS = 20  # as many as the paper trains in a round
_FOR_A_TABLE = {"rounds": 30, "local_epochs": 1}  # Rows are learnt far sooner than images.
_FOR_TRAINING = {"budget", "acts", "norms", "rates", "seeds", "out", "dry_run"}


@dataclass(frozen=True, kw_only=True)
class RecommendFlags(Flags):
    budget: str | None = option(
        None, checks.duration, "Pause after this long: 90s, 10m or 2h. The same command goes on."
    )
    acts: tuple[str, ...] = option(
        _USUAL_ACTS,
        checks.each(checks.named_or_imported(ACTIVATIONS)),
        "The activations to compare.",
    )
    norms: tuple[str, ...] = option(
        (), checks.each(checks.one_of(NORMS)), "The normalisations to compare, with each of --acts."
    )
    rates: tuple[float, ...] = option(
        (),
        checks.numbers(checks.positive),
        "The learning rates to try. Left out: --lr alone, or 0.3 to 10 times the preset's.",
    )
    seeds: int = option(5, checks.whole(2, most=100), "Paired runs of each candidate.")


class _TimeIsUp(KeyboardInterrupt):
    """It is an interruption, so the runs in progress are saved."""


class _Deadline(Callback):
    def __init__(self, seconds: float) -> None:
        self._end = time.monotonic() + seconds

    def on_record(self, progress: Progress) -> None:
        if time.monotonic() > self._end:
            raise _TimeIsUp


def recommend(arguments: Sequence[str], program: str) -> int:
    typed = parse_flags(RecommendFlags, arguments, program, _DESCRIPTION)
    request = make_request(typed if "config" in typed else {"preset": DEFAULT_PRESET} | typed)
    if request.config.dataset in NAMED_DATASETS and not typed.keys() & _FOR_TRAINING:
        _advise(request.config)
        say("\nTo test it, give your own data as --dataset, or add --out to train on this data.")
        return exit_codes.FINISHED
    if not typed.keys() & {"dataset", "data_dir", *STARTS}:
        raise InputError("A comparison needs your data. Add --dataset.")

    deadline = [_Deadline(typed["budget"])] if "budget" in typed else []
    sweep, code = _sweep(request.config, typed), UserCode()
    experiment = build_experiment(
        request.config, load_data(request.config, code), code=code, chosen=request.chosen
    )
    if not can_choose("act", experiment.config.model):
        raise InputError(f"--model={experiment.config.model} has no activation to choose.")
    suited = _suited_to_federation(experiment, typed)
    sweep["base"] |= suited
    _advise(_read_federation(experiment, suited))
    say("")
    flags = {name: typed[name] for name in ("dry_run", "allow_changed_code") if name in typed}
    flags["out"] = request.out or _usual_folder(request.config, sweep["base"])
    try:
        out, outcomes = launch_sweep(sweep, flags, code, deadline, Messages(), in_process=True)
    except _TimeIsUp:
        say(f"Cannot tell yet: the time ran out. The same command goes on in {flags['out']}.")
        return exit_codes.FINISHED
    if failed := [outcome for outcome in outcomes if outcome["status"] not in ENDED]:
        say("\n".join([*troubles(failed), "The same command tries them again."]), file=sys.stderr)
        return exit_codes.FAILED
    return exit_codes.FINISHED if request.dry_run else report([str(out.absolute())], program)


def _sweep(config: Config, typed: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """Returns the comparison in the form of a sweep file."""
    norms = typed.get("norms", ())
    acts = typed.get("acts") or ((config.act,) if len(norms) > 1 else _USUAL_ACTS)
    if "act" in typed and config.act not in acts:
        acts = (config.act, *acts)
    if len(acts) * max(1, len(norms)) < 2:
        raise InputError("A comparison needs two candidates. Give more of --acts or --norms.")
    seeds = range(config.seed, config.seed + typed.get("seeds", RecommendFlags.seeds))
    grid = {"act": acts, "norm": norms, "seed": seeds}
    rates = typed.get("rates", ())
    if rates and "lr" in typed:
        raise InputError("--lr fixes the learning rate, and --rates tunes it. Keep one.")
    if not rates and "lr" not in typed:
        rates = [float(f"{config.lr * factor:.3g}") for factor in _RATE_FACTORS]
    return {
        "base": {name: typed[name] for name in (*OPTIONS, *STARTS) if name in typed},
        "grid": {name: values for name, values in grid.items() if values},
        "tune": {"lr": rates} if rates else {},
    }


def _suited_to_federation(experiment: Experiment, typed: dict[str, Any]) -> dict[str, Any]:
    """Returns better defaults for a few named clients, unless the user has chosen a protocol."""
    config = experiment.config
    if typed.keys() & STARTS or not config.has_natural_clients or config.clients > _FEW_CLIENTS:
        return {}
    suited: dict[str, Any] = {"participation": 1}
    if experiment.dataset.has_features:
        suited |= _FOR_A_TABLE
    return {name: value for name, value in suited.items() if name not in typed}


def _read_federation(experiment: Experiment, suited: dict[str, Any]) -> Config:
    """Says who the data's clients are, and returns a config that describes them."""
    config, dataset = replace(experiment.config, **suited), experiment.dataset
    if not config.has_natural_clients:
        return config
    say(describe_clients(dataset))
    say(f"{config.cohort_size:,} of them train {config.model} in each of {config.rounds:,} rounds.")
    return replace(config, alpha=matching_alpha(dataset.strata(), dataset.train["client"]))


def _advise(config: Config) -> None:
    if not is_published_score(config.task, config.score):
        say("The paper's guideline is for the accuracy of a classification, so it is left out.")
    elif config.model in MODELS and MODELS[config.model].reads_text:
        say("The paper's guideline is not for models of text, so it is left out.")
    elif config.method.centralized:
        say("The paper's guideline is for federations. Centralized, it finds the ReLU family best.")
    else:
        advice = advise(config)
        federation = describe(vars(config), ("clients", "participation"))
        say(f"For {federation}, {config.describe_split()}:\n{advice.guideline}")
        show_tables([advice.evidence])
        say("\n" + "\n".join(advice.cautions))


def _usual_folder(config: Config, base: dict[str, Any]) -> Path:
    """Returns a folder that the same options find again, and that other options do not share."""
    digest = hashlib.sha256(repr(sorted(base.items())).encode()).hexdigest()[:6]
    return Path("runs", f"recommend-{Path(config.dataset).stem}-{digest}")
