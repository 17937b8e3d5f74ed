"""One run from start to end, for `fa.run` and for the command line."""

import json
import socket
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, NamedTuple

import jax

from fedjax_act.config.config import Config
from fedjax_act.config.effects import idle_flags
from fedjax_act.config.objects import name_objects
from fedjax_act.config.parts.data import data_identity, load_data
from fedjax_act.config.programs import PROGRAMS, options_seen
from fedjax_act.config.settle import resolve
from fedjax_act.config.user_code import UserCode
from fedjax_act.errors import InputError, naming_arguments
from fedjax_act.nn.kernels.build import uses_kernels
from fedjax_act.storage import checkpoints, lock, resume
from fedjax_act.storage.saved_config import SavedConfig
from fedjax_act.storage.stored_run import StoredRun, open_run
from fedjax_act.training import exit_codes, hosts
from fedjax_act.training.active_run import Run
from fedjax_act.training.blow_up import BlowUpWarning
from fedjax_act.training.callbacks import Callback, check_callbacks
from fedjax_act.training.cluster import join
from fedjax_act.training.compilation_cache import kept_compilations
from fedjax_act.training.compiled import CompiledRound
from fedjax_act.training.descriptions import describe_divergence, describe_result, describe_start
from fedjax_act.training.device import (
    check_not_a_pod,
    device_memory,
    unused_accelerator,
    visible_mesh,
)
from fedjax_act.training.experiment import Experiment, build_experiment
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
from fedjax_act.training.run_cost import check_memory, count_run_cost
from fedjax_act.training.saved_run import SavedRun, load_run, with_objects
from fedjax_act.training.trackers.flags import trackers_of
from fedjax_act.version import describe_versions, versions


class Outcome(NamedTuple):
    exit_code: int
    config: Config | None = None  # None on a host that only followed
    folder: Path | None = None  # None there too, and after a dry run
    divergence: str | None = None  # what to tell the user, if the run has diverged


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
            `out="runs/mine"`, `resume=True`, `algorithm_args={"alpha": 0.1}`. Some also take
            objects. `task` takes a `Task`, or its class. `model` takes a Flax module, or its
            class or factory. `act` takes a function.
            `algorithm` takes a `Rule`, or its class or factory. `optimizer` takes a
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
    messages = Messages.for_library(quiet)
    code = UserCode()
    watchers = check_callbacks(callbacks)
    given = check_keywords(RunFlags, name_objects(options, code))
    outcome = launch(given, code, watchers, messages)
    if outcome.folder is None:
        if outcome.exit_code not in (exit_codes.FINISHED, exit_codes.DIVERGED):
            raise RuntimeError(f"Process 0 ended the run, with exit code {outcome.exit_code}.")
        recorded = asdict(outcome.config) if outcome.config else {}
        saved = SavedRun(config=recorded, metrics=[], summary=None, variables=None, round=None)
        return with_objects(saved, code.objects)
    if outcome.divergence:
        messages.warn(outcome.divergence)
    return with_objects(load_run(outcome.folder), code.objects)


def launch(
    given: dict[str, Any], code: UserCode, callbacks: Sequence[Callback], messages: Messages
) -> Outcome:
    """Trains a run. `given` holds the checked values of those `RunFlags` that the user gave."""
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


def _run(
    request: Request,
    code: UserCode,
    callbacks: Sequence[Callback],
    messages: Messages,
    leader: hosts.Leader | None,
) -> Outcome:
    out, say = request.out, messages.say
    trackers_of(request.config)  # A missing extra is refused before the data is loaded.
    with ExitStack() as held:
        locked = stored = None
        if out is not None and request.resume:
            locked = held.enter_context(lock.lock_folder(out))
            stored = resume.open_to_continue(out)
            settled = resolve(request.config)
            if not _needs_data_to_compare(settled, stored.config, code):
                resume.check_options(stored, settled)
                has_same_data = data_identity(settled) == data_identity(stored.config)
                if has_same_data and stored.has_ended(settled.rounds) and not request.dry_run:
                    return _ended_already(request, stored, settled, code, say)
        elif out is not None:
            lock.check_unused(out)
        experiment = _prepare(request, code, messages, leader)
        config = experiment.config
        if stored is not None:
            for warning in experiment.check_continues(stored, request.allow_changed_code):
                messages.warn(warning)
            if stored.has_ended(config.rounds) and not request.dry_run:
                return _ended_already(request, stored, config, code, say)
            if news := describe_versions([stored.saved.versions, versions()]):
                messages.warn(f"the run goes on under other versions: {news}.")
        elif request.repeats:
            for name in dict.fromkeys(_differences(request.repeats, experiment)):
                messages.warn(f"{name} differs from that run's, so the results will.")
        has_checkpoint = stored is not None and checkpoints.newest(stored.folder) is not None
        if not has_checkpoint and experiment.start.note:
            say(experiment.start.note)
        cost = count_run_cost(experiment)
        check_memory(cost, device_memory())
        _say_idle(request, config, code, say)
        say(describe_start(experiment, cost))
        if request.dry_run:
            say(json.dumps(asdict(config), indent=2))
            return Outcome(exit_codes.FINISHED, config)

        uses_kernels()  # It may refuse, so it comes before anything is written.
        held.enter_context(kept_compilations())
        if leader:
            compiled = leader.compiled(experiment, say)
        else:
            compiled = CompiledRound(experiment, notify=say)
        if locked is None:
            new_lock = lock.lock_unused(out) if out else lock.lock_under_runs(request.config)
            locked = held.enter_context(new_lock)
        watchers = list(callbacks)
        if messages.shows_rounds:
            watchers.append(RoundDisplay(experiment.score))
        watchers.append(BlowUpWarning(experiment, messages.warn))
        active = Run(experiment, compiled, locked, preset=request.preset, callbacks=watchers)
        after = f", after round {active.rounds_done}" if active.rounds_done else ""
        say(f"Writing to {locked.folder}{after}")
        train(compiled, [active])
        if active.error is not None:
            raise active.error
        return _conclude(open_run(locked.folder), say)


def _needs_data_to_compare(asked: Config, stored: Config, code: UserCode) -> bool:
    """Returns whether the data or a user's code may yet change the options that were asked for."""
    if asked.has_natural_clients or code.checksums(asked):
        return True
    return stored.model == "mlp" and asked != stored  # Rows of features may have chosen it.


def _prepare(
    request: Request, code: UserCode, messages: Messages, leader: hosts.Leader | None
) -> Experiment:
    if warning := unused_accelerator(jax.default_backend()):
        messages.warn(warning)
    messages.say(request.origin)
    if leader:
        leader.announce(request.config, request.chosen)
    dataset = load_data(request.config, code, messages.say)
    messages.say(dataset.describe())
    return build_experiment(
        request.config, dataset, visible_mesh(), code, chosen=request.chosen, notify=messages.say
    )


def _ended_already(
    request: Request, run: StoredRun, settled: Config, code: UserCode, say: Callable[[str], None]
) -> Outcome:
    _say_idle(request, settled, code, say)
    say(f"The run in {run.folder} has ended already.")
    return _conclude(replace(run, saved=run.saved._replace(config=settled)), say)


def _conclude(run: StoredRun, say: Callable[[str], None]) -> Outcome:
    if run.status == "diverged":
        return Outcome(exit_codes.DIVERGED, run.config, run.folder, describe_divergence(run))
    say(describe_result(run))
    return Outcome(exit_codes.FINISHED, run.config, run.folder)


def _differences(repeated: SavedConfig, experiment: Experiment) -> Iterator[str]:
    """Yields what has the name that it had in the run to repeat, but other contents."""
    then, now = repeated.config, experiment.config
    has_same_data = repeated.data_checksum in (None, experiment.data_checksum)
    if then.dataset == now.dataset and not has_same_data:
        yield "the data"
    checksums = {**experiment.checksums, **experiment.start.checksums}
    for part in resume.changed_parts(repeated, checksums):
        if part in PROGRAMS:
            has_same_name = options_seen(then, part) == options_seen(now, part)
        else:
            has_same_name = getattr(then, part) == getattr(now, part)
        if has_same_name:
            yield resume.describe_own(now, part)


def _say_idle(
    request: Request, settled: Config, code: UserCode, say: Callable[[str], None]
) -> None:
    newest = checkpoints.newest(request.out) if request.out and request.resume else None
    flags = idle_flags(request.config, settled, request.given, int(newest.name) if newest else 0)
    if "lr" in request.given and code.is_ready_made(settled.optimizer):
        flags.append("--lr")
    if flags:
        say(f"Without effect on this run: {', '.join(flags)}.")
