"""Deciding which side of each difference is ahead, with allowance for their number."""

from collections.abc import Sequence
from typing import NamedTuple

from fedjax_act.report.cells import Cell
from fedjax_act.report.comparisons import Difference
from fedjax_act.report.intervals import interval, significant
from fedjax_act.report.records import SECONDS
from fedjax_act.report.units import shown
from fedjax_act.tasks.scores import Score


class Lead(NamedTuple):
    """The outcome of a difference."""

    winner: Cell | None = None
    objection: str = ""  # why a lead that the interval shows does not count


def final_leads(score: Score, differences: Sequence[Difference]) -> list[Lead]:
    """Returns the outcome of each difference in the final score."""
    finals = [each.mean("final") for each in differences]
    real = significant([final.p_value for final in finals])
    leads = []
    for each, final, is_real in zip(differences, finals, real, strict=True):
        if is_real:
            leads.append(_lead(each, score.merit(final.mean)))
        elif final.margin is not None and abs(final.mean or 0) > final.margin:
            leads.append(Lead(objection="that could be chance among so many comparisons"))
        else:
            leads.append(Lead())
    return leads


def leads_to_target(
    score: Score, differences: Sequence[Difference], target: float, unit: str
) -> list[Lead]:
    """Returns the outcome of each difference in the rounds to a target, or ratio of the seconds."""
    gaps = [
        each.log_time_ratio(target) if unit == SECONDS else each.way_to(target, unit)
        for each in differences
    ]
    real = significant([gap.p_value for gap in gaps])
    leads = []
    for each, gap, is_real in zip(differences, gaps, real, strict=True):
        # Where a seed missed the target, the pairs that are left were chosen by their outcome.
        is_whole = gap.seeds == each.shared_seeds
        lead = _lead(each, -(gap.mean or 0)) if is_real and is_whole else Lead()
        if lead.winner and not _is_first_on_other_samples(score, each, lead.winner, target, unit):
            lead = Lead(objection="it may hang on the test samples")
        leads.append(lead)
    return leads


def _lead(each: Difference, gain: float) -> Lead:
    winner = each.cell if gain > 0 else each.baseline
    if winner.has_diverged:
        return Lead(objection="the better side diverged with some seed")
    if each.mean("final").sampling_margin is None:
        return Lead(objection="the interval covers only the seeds")
    return Lead(winner)


def _is_first_on_other_samples(
    score: Score, each: Difference, winner: Cell, target: float, unit: str
) -> bool:
    """Returns whether the winner still comes first with the worst luck in its samples."""
    handicap = (each.mean("final").sampling_margin or 0) / shown(score, 1)
    loser = each.baseline if winner is each.cell else each.cell
    ours = winner.ways_to(target + score.merit(handicap), unit)
    theirs = loser.ways_to(target, unit)
    seeds = theirs.keys() & winner.runs.keys()
    if not seeds <= ours.keys():
        return False
    return (interval([ours[seed] - theirs[seed] for seed in seeds]).mean or 0) < 0
