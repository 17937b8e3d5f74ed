"""One run from start to end, for `fa.run` and for the command line."""

import json
import socket
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import asdict
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import jax

from fedjax_act.config.effects import idle_flags
from fedjax_act.config.model_check import method_alone, network_alone
from fedjax_act.config.objects import name_objects
from fedjax_act.config.options import Config
from fedjax_act.config.programs import PROGRAMS
from fedjax_act.config.settle import resolve
from fedjax_act.config.stages import describe_account, epsilon_after
from fedjax_act.config.user_code import UserCode
from fedjax_act.errors import InputError, naming_arguments
from fedjax_act.nn.conv.native.build import uses_kernels
from fedjax_act.storage import checkpoints, lock, resume, run_folder
from fedjax_act.storage.loading import SavedRun, load_run, with_objects
from fedjax_act.storage.saved_config import SavedConfig
from fedjax_act.training import exit_codes, hosts
from fedjax_act.training.active_run import Run
from fedjax_act.training.blow_up import BlowUpWarning
from fedjax_act.training.callbacks import Callback, check_callbacks
from fedjax_act.training.cluster import join
from fedjax_act.training.compilation_cache import kept_compilations
from fedjax_act.training.compiled import CompiledRound
from fedjax_act.training.device import (
    check_not_a_pod,
    describe_device,
    device_memory,
    product_type,
    unused_accelerator,
    visible_mesh,
)
from fedjax_act.training.experiment import Experiment, build_experiment, load_data
from fedjax_act.training.loop import train
from fedjax_act.training.progress import Messages, RoundDisplay
from fedjax_act.training.request import (
    CLUSTER,
    Request,
    RunFlags,
    check_keywords,
    check_run_flags,
    make_request,
)
from fedjax_act.training.run_cost import RunCost, check_memory, count_run_cost
from fedjax_act.training.suiting import suited
from fedjax_act.training.trackers.flags import trackers_of
from fedjax_act.training.tuning import describe_measured
from fedjax_act.version import describe_versions, versions


class Outcome(NamedTuple):
    exit_code: int
    config: Config | None = None  # None on a host that only followed
    folder: Path | None = None  # None there too, and after a dry run


@naming_arguments()
def run(
    *,
    callbacks: Iterable[Callback | Callable[..., Any]] = (),
    quiet: bool = False,
    **options: Any,
) -> SavedRun:
    """Trains one federation, as `fedjax-act run` does, with the same numbers and run folder.

    Args:
        callbacks: `Callback` objects, or functions that get a `Progress` after each round.
        quiet: Print nothing.
        **options: Any flag of `fedjax-act run`, with underscores: `preset="quick"`, `rounds=3`,
            `out="runs/mine"`, `resume=True`, `algorithm_args={"alpha": 0.1}`. Five also take
            objects. `model` takes a Flax module, or its class or factory. `act` takes a
            function. `algorithm` takes a `Rule`, or its class or factory. `optimizer` takes a
            function of the rate, such as `optax.adam`, or a ready-made optax optimiser.
            `dataset` takes a `Dataset`, `(images, labels)`, a pair of those for training and
            testing, or a dict of arrays named as in an `.npz`.

    Returns:
        The run, as `load_run` gives it. One that diverged is returned too, with a warning.
        After `dry_run=True` it holds only the config, and on a host that follows, nothing.

    Raises:
        InputError: An option, the data or your code cannot be used. Nothing has been written.
        OSError: The folder could not be written.
    """
    messages, code = Messages.for_library(quiet), UserCode()
    watchers = check_callbacks(callbacks) + [RoundDisplay()] * (not quiet)
    given = check_keywords(RunFlags, name_objects(options, code))
    exit_code, config, folder = launch(given, code, watchers, messages)
    if folder is None:
        if exit_code not in (exit_codes.FINISHED, exit_codes.DIVERGED):
            raise RuntimeError(f"Process 0 ended the run, with exit code {exit_code}.")
        recorded = asdict(config) if config else {}
        saved = SavedRun(config=recorded, metrics=[], summary=None, variables=None, round=None)
        return with_objects(saved, code.objects)
    if exit_code == exit_codes.DIVERGED:
        messages.warn(describe_divergence(folder))
    return with_objects(load_run(folder), code.objects)


def launch(
    given: dict[str, Any], code: UserCode, callbacks: Sequence[Callback], messages: Messages
) -> Outcome:
    """`given` holds the checked values of those `RunFlags` that the user gave."""
    check_run_flags(given)
    if not (given.get("distributed") or "coordinator" in given):
        check_not_a_pod()
        return _run(make_request(given), code, callbacks, messages, None)
    cluster = join(*(given.get(name) for name in CLUSTER))
    if cluster.number > 0:
        return Outcome(hosts.follow(cluster, code, messages.say))
    messages.say(f"Process 0, on {socket.gethostname()}, leads and writes the run.")
    leader = hosts.Leader(cluster)
    try:
        outcome = _run(make_request(given), code, callbacks, messages, leader)
    except (InputError, OSError, MemoryError, KeyboardInterrupt) as error:
        leader.dismiss(exit_codes.code_of(error))
        raise
    leader.dismiss(outcome.exit_code)
    return outcome


def describe_divergence(folder: Path) -> str:
    return f"Diverged. {(run_folder.read_summary(folder) or {})['reason']} A lower --lr may help."


def _run(
    request: Request,
    code: UserCode,
    callbacks: Sequence[Callback],
    messages: Messages,
    leader: hosts.Leader | None,
) -> Outcome:
    config, out, say = request.config, request.out, messages.say
    trackers_of(config)  # A missing extra is refused before the data is loaded.

    @cache
    def prepare() -> Experiment:
        if warning := unused_accelerator(jax.default_backend()):
            messages.warn(warning)
        say(request.origin)
        if leader:
            leader.announce(config, request.chosen)
        dataset = load_data(config, code, say)
        say(dataset.describe())
        fitted = suited(config, dataset, request.chosen, code, say)
        return build_experiment(fitted, dataset, visible_mesh(), code)

    with ExitStack() as held:
        locked = saved = None
        if out is not None and request.resume:
            locked = held.enter_context(lock.lock_folder(out))
            saved = resume.saved_run(out)
            settled = resolve(config)
            if config.follows_data_or_code or (
                saved.config.model == "mlp" and settled != saved.config
            ):
                settled = prepare().config
            resume.check_options(out, saved.config, settled)
            checksums = prepare().checksums if code.checksums(settled) else {}
            for doubt in resume.check_code(out, saved, checksums, request.allow_changed_code):
                messages.warn(doubt)
            if resume.has_ended(out, settled) and not request.dry_run:
                if (config.dataset, config.reading) != (saved.config.dataset, saved.config.reading):
                    resume.check_data(out, saved, prepare().data_checksum)
                _say_idle(request, settled, code, say)
                say(f"The run in {out} has ended already.")
                return _conclude(settled, out, say)
        elif out is not None:
            lock.check_unused(out)
        experiment = prepare()
        if out is not None and saved is not None:
            resume.check_data(out, saved, experiment.data_checksum)
        if not (saved and out and checkpoints.newest(out)) and experiment.start.note:
            say(experiment.start.note)
        if request.repeats and not saved:
            for name in dict.fromkeys(_differences(request.repeats, experiment)):
                messages.warn(f"{name} differs from that run's, so the results will.")
        if saved and (news := describe_versions([saved.versions, versions()])):
            messages.warn(f"the run goes on under other versions: {news}.")
        cost = count_run_cost(experiment)
        check_memory(cost, device_memory())
        _say_idle(request, experiment.config, code, say)
        say(_describe(experiment, cost))
        if request.dry_run:
            say(json.dumps(asdict(experiment.config), indent=2))
            return Outcome(exit_codes.FINISHED, experiment.config)

        uses_kernels()  # It may refuse, so it comes before anything is written.
        held.enter_context(kept_compilations())
        compiled = leader.compiled(experiment, say) if leader else None
        compiled = compiled or CompiledRound(experiment, notify=say)
        locked = locked or held.enter_context(
            lock.lock_unused(out) if out else lock.lock_under_runs(config)
        )
        watchers = [*callbacks, BlowUpWarning(lambda _, news: messages.warn(news))]
        active = Run(experiment, compiled, locked, preset=request.preset, callbacks=watchers)
        after = f", after round {active.rounds_done}" if active.rounds_done else ""
        say(f"Writing to {locked.folder}{after}")
        train(compiled, [active])
        if active.error is not None:
            raise active.error
        return _conclude(experiment.config, locked.folder, say)


def _conclude(config: Config, folder: Path, say: Callable[[str], None]) -> Outcome:
    summary = run_folder.read_summary(folder) or {}
    if summary["status"] == "diverged":
        return Outcome(exit_codes.DIVERGED, config, folder)
    if summary["status"] == "stopped":
        say(summary["reason"])
    if (worst := summary.get("client_accuracy_worst_tenth")) is not None:
        say(
            f"Across clients: mean {summary['client_accuracy_mean']:.1%}, deviation "
            f"{summary['client_accuracy_deviation']:.1%}, worst tenth {worst:.1%}."
        )
    if summary["final_accuracy"] is not None:
        say(
            f"Final accuracy {summary['final_accuracy']:.2%}, best {summary['best_accuracy']:.2%}, "
            f"{summary['images_per_second']:,.0f} images a second. See {folder / run_folder.CURVES}"
        )
    if summary.get("epsilon"):
        say(
            f"It spent epsilon {summary['epsilon']:.4g} at delta {summary['delta']:g} "
            f"({describe_account(config)})."
        )
    if "picked_round" in summary:
        say(
            f"Validation picks round {summary['picked_round']}, with "
            f"{summary['picked_validation_accuracy']:.2%}. Its test accuracy is "
            f"{summary['picked_accuracy']:.2%}."
        )
    if run_folder.ended_at_chance(summary):
        say(
            "It ended at chance: always guessing the commonest class does about as well. Check "
            "the classes above, and try another --lr or more --rounds."
        )
    return Outcome(exit_codes.FINISHED, config, folder)


def _differences(repeated: SavedConfig, experiment: Experiment) -> Iterator[str]:
    """What has the name that it had in the run to repeat, but other contents."""
    then, now = repeated.config, experiment.config
    if then.dataset == now.dataset and repeated.data_checksum not in (
        None,
        experiment.data_checksum,
    ):
        yield "the data"
    checksums = {**experiment.checksums, **experiment.start.checksums}
    same_programs = network_alone(then) == network_alone(now) and method_alone(
        then
    ) == method_alone(now)
    for part in resume.changed_parts(repeated, checksums):
        if same_programs if part in PROGRAMS else getattr(now, part) == getattr(then, part):
            yield resume.describe_own(now, part)


def _say_idle(
    request: Request, settled: Config, code: UserCode, say: Callable[[str], None]
) -> None:
    newest = checkpoints.newest(request.out) if request.out and request.resume else None
    flags = idle_flags(request.config, settled, request.given, int(newest.name) if newest else 0)
    flags += ["--lr"] * ("lr" in request.given and code.is_ready_made(settled.optimizer))
    if flags:
        say(f"Without effect on this run: {', '.join(flags)}.")


def _describe(experiment: Experiment, cost: RunCost) -> str:
    config, count = experiment.config, f"{experiment.devices} x " * (experiment.devices > 1)
    lines = []
    if "client" in experiment.dataset.train and not config.has_natural_clients:
        lines.append("The data's own clients are dealt out afresh. --partition=natural keeps them.")
    trained = f" ({experiment.traits.trained_parameters:,} train)" * bool(config.freeze)
    lines += [
        f"{config.title()}.",
        f"{experiment.cost.parameters:,} parameters{trained}, {config.rounds:,} rounds: "
        f"{cost.describe()}, on {count}{describe_device()['kind']}.",
    ]
    if (products := product_type(config.precision, config.matmul_precision)) != config.precision:
        lines.append(
            f"Products are rounded to {products}; --matmul-precision=highest keeps float32."
        )
    if config.is_private:
        lines.append(
            f"Privacy: uploads are clipped to {config.dp_clip:g}, and their sum gets noise of "
            f"{config.dp_noise:g} times that. All rounds spend epsilon "
            f"{epsilon_after(config, config.rounds):.4g} at delta {config.dp_delta:g} "
            f"({describe_account(config)})."
        )
        if config.has_secret:
            lines.append(
                f"Give nobody the run's file {run_folder.SECRET!r}, which the noise follows."
            )
    elif config.dp_clip:
        lines.append(
            "Uploads are clipped, which is not private without --dp-epsilon or --dp-noise."
        )
    if cost.stack_bytes:
        lines.append(f"The cohort's uploads are stacked, in {cost.stack_bytes / 1e6:,.1f} MB.")
    if experiment.tuning.host_feed:
        state = f", and up to {cost.host_bytes / 1e9:,.2f} GB of clients' state" * bool(
            cost.host_bytes
        )
        lines.append(f"The host keeps the data{state}, and feeds each round its cohort's share.")
    if experiment.tuning.measured:
        lines.append(describe_measured(experiment.tuning))
    return "\n".join(lines)
