"""What a study has found, in the sentences with which a report opens."""

from collections.abc import Sequence

from fedjax_act.report.axes import without_plain
from fedjax_act.report.cells import Cell, Study
from fedjax_act.report.comparisons import Difference
from fedjax_act.report.leads import final_leads, leads_to_target
from fedjax_act.report.records import SECONDS
from fedjax_act.report.targets import describe_ratio, describe_target
from fedjax_act.tasks.scores import CLOCK

_MOST_LEADS = 3
_UNEQUAL = 1.1  # the ratio of two runs' simulated times from which a reader is told


def verdict(study: Study, differences: Sequence[Difference], target: float | None) -> list[str]:
    """Returns one or more sentences, of which the first is the main finding."""
    sentences = _findings(study, differences, f"final {study.score.label}")
    if timed := [each for each in differences if each.has_clocks]:
        if target is not None:
            sentences = [*_findings_by_the_clock(study, timed, target), *sentences]
        sentences += _unequal_times(timed, target)
    if study.score.by_clients:
        sentences.append(
            "Every run is judged by the mean of its clients' scores, each from the model that the "
            "client would use."
        )
    elif any(run.is_personal for run in study.runs):
        sentences.append("The server's models are judged, although some clients use their own.")
    return sentences


def _findings(study: Study, differences: Sequence[Difference], judged: str) -> list[str]:
    if not differences:
        return [_without_differences(study, judged)]
    leads = list(zip(differences, final_leads(study.score, differences), strict=True))
    leads.sort(key=lambda pair: -abs(pair[0].mean("final").mean or 0))
    decided = [(each, lead.winner) for each, lead in leads if lead.winner]
    if decided:
        sentences = [
            f"In {judged}, {_gap(study, each, winner, 'is ahead of')}."
            for each, winner in decided[:_MOST_LEADS]
        ]
        if len(differences) > 1:
            sentences.append(
                f"One side is ahead in {len(decided):,} of the {len(differences):,} comparisons."
            )
        return sentences

    tested = [(each, lead) for each, lead in leads if each.mean("final").margin is not None]
    if not tested:
        return [f"No setting can be called ahead in {judged} without two seeds in common."]
    widest, lead = tested[0]
    gain = study.score.merit(widest.mean("final").mean)
    if gain == 0:
        return [f"No setting is ahead in {judged}, since all that were compared are level."]
    gap = _gap(study, widest, widest.cell if gain > 0 else widest.baseline, "leads")
    return [
        f"No setting can be called ahead in {judged}.",
        f"At the most, {gap}, but {lead.objection or 'that could be chance'}.",
    ]


def _findings_by_the_clock(study: Study, timed: Sequence[Difference], target: float) -> list[str]:
    goal = describe_target(study.score, target)
    leads = zip(timed, leads_to_target(study.score, timed, target, SECONDS), strict=True)
    won = [_seen_from(each, lead.winner) for each, lead in leads if lead.winner]
    won.sort(key=lambda each: each.log_time_ratio(target).mean or 0)
    sentences = []
    for each in won[:_MOST_LEADS]:
        better, worse = _sides(study, each)
        share = describe_ratio(each.log_time_ratio(target))
        phrase = f"{better} reaches {goal} in {share} of the time of {worse}"
        sentences.append(f"By the clock, {_with_place(study, each, phrase)}.")
    return sentences or [f"No setting can be called ahead in the simulated time to {goal}."]


def _unequal_times(timed: Sequence[Difference], target: float | None) -> list[str]:
    """Warns that a lead in the final score may have been bought with time."""
    times = [[cell.spent(CLOCK) or 0 for cell in (each.cell, each.baseline)] for each in timed]
    ratio = max((max(pair) / min(pair) for pair in times if min(pair) > 0), default=1)
    if ratio < _UNEQUAL:
        return []
    advice = " --target compares them by the time to one score." if target is None else ""
    return [f"The final scores come after simulated times that differ {ratio:.1f}-fold.{advice}"]


def _seen_from(each: Difference, winner: Cell) -> Difference:
    """Returns the difference in which the winner is the cell, and the other its baseline."""
    return each if winner is each.cell else Difference(each.axis, each.baseline, each.cell)


def _sides(study: Study, each: Difference) -> tuple[str, str]:
    ours, theirs = (study.choice(cell, each.axis) for cell in (each.cell, each.baseline))
    own = each.describe_baseline(study.axes, study.show)
    return ours, f"{theirs} ({own})" if own else theirs


def _with_place(study: Study, each: Difference, phrase: str) -> str:
    place = without_plain(each.cell.setting, study.without(each.axis))
    place = [name for name in place if name in each.cell.acting]
    return f"{phrase}, with {study.describe(each.cell, place)}" if place else phrase


def _gap(study: Study, each: Difference, winner: Cell, verb: str) -> str:
    each = _seen_from(each, winner)
    better, worse = _sides(study, each)
    lead = each.mean("final")
    size = lead._replace(mean=abs(lead.mean or 0)).text(study.score)
    if study.score.percent:
        size += " points"
    return _with_place(study, each, f"{better} {verb} {worse} by {size}")


def _without_differences(study: Study, judged: str) -> str:
    if len(study.cells) > 1:
        return "No two settings were compared, so none is ahead. --compare names what to compare."
    final = study.cells[0].mean("final")
    if final.mean is None:
        return f"No run has a {judged}."
    unit = " per cent" if study.score.percent else ""
    return f"The one setting has a {judged} of {final.text(study.score)}{unit}."
