"""The contests of `[tune]`: which runs compete, what each still has to train, and who has won."""

import hashlib
import statistics
from collections import defaultdict
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from fedjax_act.config.arguments import flattened
from fedjax_act.config.config import Config
from fedjax_act.errors import InputError
from fedjax_act.storage import resume, run_folder
from fedjax_act.storage.picks import Pick, Trial
from fedjax_act.storage.stored_run import open_run
from fedjax_act.sweep.halving import LOST, Rung, Standing, halve, plan_rungs
from fedjax_act.sweep.plan import PlannedRun, has_reached, is_done, samples_identity
from fedjax_act.tasks.scores import Score, is_blown_up

# One round's score is noisy, so a trial is judged by its mean over this last share of its rounds.
_JUDGED_SHARE = 0.2


class Stage(NamedTuple):
    """A stage is where some contests stand, by what their folders hold."""

    picks: list[Pick]
    results: list[PlannedRun]  # the runs that are known to be the sweep's results
    trials: list[PlannedRun]  # those that must reach their `pause_at` before a pick can be made
    expected: list[PlannedRun]  # the work of the open contests, with stand-ins for their winners


@dataclass(frozen=True)
class Contest:
    """A contest has the candidates of one setting. Each is a list of runs, one for each seed.

    The first seed's runs are the trials, and the others are trained for the winner alone.
    """

    candidates: list[list[PlannedRun]]
    by_clients: bool  # whether the sweep is judged by the clients' scores

    @property
    def trials(self) -> list[PlannedRun]:
        return [runs[0] for runs in self.candidates]

    @property
    def score(self) -> Score:
        """The score that picks. Centralized training has no clients to judge by."""
        experiment = self.trials[0].experiment
        by_clients = self.by_clients and "validation" in experiment.client_tests
        return experiment.score._replace(by_clients=by_clients)

    @property
    def rungs(self) -> list[Rung]:
        config = self.trials[0].experiment.config
        return plan_rungs(len(self.candidates), config.rounds, config.eval_every)

    @property
    def restarts(self) -> int:
        """How often a trial goes on from its checkpoint."""
        return sum(rung.candidates for rung in self.rungs[1:])

    def stage(self) -> Stage:
        trials = self.trials
        if len(trials) == 1:
            return Stage([], self.candidates[0], [], [])
        score = self.score
        standing = halve(self.rungs, lambda number, round: _merit(trials[number], round, score))
        pick = self._pick(standing)
        if standing.winner is None:
            waiting = [trials[number].until(round) for number, round in standing.waiting.items()]
            return Stage([pick], [], waiting, self._budget())
        winners = self.candidates[standing.winner]
        return Stage([pick], [replace(run, ended=_has_ended(run)) for run in winners], [], [])

    def _budget(self) -> list[PlannedRun]:
        """Returns the runs as they would be trained if the earlier candidates were the better."""
        ends = {number: rung.round for rung in self.rungs for number in range(rung.candidates)}
        trials = [trial.until(ends[number]) for number, trial in enumerate(self.trials)]
        return [*trials, *self.candidates[0][1:]]

    def _pick(self, standing: Standing) -> Pick:
        score = self.score
        trials = []
        for number, run in enumerate(self.trials):
            round, merit = standing.judged.get(number, (0, LOST))
            value = None if merit == LOST else score.merit(merit)
            trials.append(
                Trial(folder=run.folder.name, values=run.tuned, round=round, validation=value)
            )
        runs = [] if standing.winner is None else self.candidates[standing.winner]
        varies = _varying_options(self.trials)
        return Pick(
            setting=_digest_of_setting(self.trials[0].experiment.config, varies),
            varies=varies,
            score=score.name,
            validation_key=score.validation_key,
            trials=trials,
            winner=runs[0].folder.name if runs else None,
            seeds=[run.experiment.config.seed for run in self.candidates[0]],
            runs=[run.folder.name for run in runs],
        )


def find_contests(runs: list[PlannedRun]) -> list[Contest]:
    """Gathers the runs into contests. A run that is not tuned has one to itself."""
    found: dict[Any, dict[Any, list[PlannedRun]]] = defaultdict(lambda: defaultdict(list))
    for run in runs:
        if not run.tuned:
            key = run.folder
        elif run.experiment.dataset.test_is_drawn:
            # One seed's validation samples are among another's test samples.
            key = run.setting, run.experiment.config.seed
        else:
            key = run.setting
        found[key][tuple(run.tuned.items())].append(run)
    # A report judges all runs by their clients if any has personal models, so tuning does too.
    personal = any(run.experiment.traits.personal for run in runs)
    contests = [Contest(list(candidates.values()), personal) for candidates in found.values()]
    for contest in contests:
        if len(contest.candidates) > 1:
            _check(contest)
    return contests


def current_stage(contests: list[Contest]) -> Stage:
    whole = Stage([], [], [], [])
    for contest in contests:
        for gathered, part in zip(whole, contest.stage(), strict=True):
            gathered.extend(part)  # pyright: ignore[reportArgumentType]
    return whole


def _check(contest: Contest) -> None:
    experiments = [trial.experiment for trial in contest.trials]
    if any(experiment.config.reads_privately for experiment in experiments):
        raise InputError(
            "Tuning would spend privacy that no epsilon covers, since every trial reads the "
            "clients' data and the pick depends on it. Tune on public data, and give the private "
            "run those values, such as its --lr."
        )
    if len({samples_identity(experiment.config) for experiment in experiments}) > 1:
        raise InputError(
            f"[tune] varies {' and '.join(contest.trials[0].tuned)}, so its candidates would be "
            "judged on different samples. Move what changes the data to [grid]."
        )
    if experiments[0].dataset.validation is None:
        raise InputError("[tune] picks on a validation split, so validation must be above 0.")


def _merit(run: PlannedRun, round: int, score: Score) -> float | None:
    """Returns a trial's merit after a round, or None if it has yet to get there.

    Later rounds have no say, so a trial that has gone on keeps the merit that it had.
    """
    if not (run.folder / run_folder.CONFIG).exists():
        return None
    stored, experiment = open_run(run.folder), run.experiment
    if not has_reached(stored, experiment.config, round):
        return None
    lines = stored.lines[:round]
    if stored.status == "diverged" and len(stored.lines) <= round:
        return LOST
    if is_blown_up(lines[-1]["train_loss"], experiment.guessing_loss):
        return LOST
    key = score.validation_key
    values = [line[key] for line in lines if key in line]
    latest = values[int((1 - _JUDGED_SHARE) * len(values)) :]
    if not latest or None in latest:
        return LOST
    return score.merit(statistics.fmean(latest))


def _has_ended(run: PlannedRun) -> bool:
    has_begun = (run.folder / run_folder.CONFIG).exists()
    return has_begun and is_done(open_run(run.folder), run.experiment.config)


def _varying_options(trials: list[PlannedRun]) -> list[str]:
    options = [flattened(vars(trial.experiment.config)) for trial in trials]
    names = sorted(set().union(*options))
    return [name for name in names if len({each.get(name) for each in options}) > 1]


def _digest_of_setting(config: Config, varies: list[str]) -> str:
    options = flattened(resume.fixed_options(config)) | {"dataset": config.dataset}
    fixed = {name: value for name, value in options.items() if name not in ("seed", *varies)}
    return hashlib.sha256(repr(fixed).encode()).hexdigest()[:16]
