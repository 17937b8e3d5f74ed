"""The tables on Population Normalization at a small batch."""

from experiments.rebuild.runs import Results, Rows, best, final, last
from experiments.rebuild.verdicts import CLAIM_HEADER, claim

NAMES = {"pn": "PN", "bn": "BatchNorm", "gn": "GroupNorm"}
_SMALL = "claims/small-batch"


def accuracies(results: Results) -> Rows:
    def row(words: str, norm: str) -> list[str]:
        percents = [results.scores(measure, _SMALL, norm=norm) for measure in (final, best)]
        losses = [results.scores(last(f"{m}_loss"), _SMALL, norm=norm) for m in ("train", "test")]
        seeds = str(percents[0].interval.seeds)
        return [words, *(each.text() for each in percents), *(x.text(2) for x in losses), seeds]

    return [
        ["", "Final accuracy", "Best accuracy", "Training loss", "Test loss", "Seeds"],
        *(row(f"Batch 8, {name}", norm) for norm, name in NAMES.items()),
    ]


def claims(results: Results) -> Rows:
    rows = [CLAIM_HEADER]
    for norm in ("bn", "gn"):
        pn, other = (results.scores(final, _SMALL, norm=each) for each in ("pn", norm))
        rows.append(claim(f"At batch 8, PN beats {NAMES[norm]}", "No figure", pn - other))
    return rows


def rates(results: Results) -> Rows:
    tried = (0.004, 0.01, 0.025)
    tuning = [tuned(results, "claims/small-batch-rates", tried, norm=norm) for norm in NAMES]
    return [["Rates", *NAMES.values()], [", ".join(map(str, tried)), *tuning]]


def tuned(results: Results, study: str, rates: tuple[float, ...], **options: str) -> str:
    """Each rate's accuracy, with the best in bold."""
    scores = [final(*results.runs(study, lr=rate, **options)) for rate in rates]
    return ", ".join(f"**{each:.1f}**" if each == max(scores) else f"{each:.1f}" for each in scores)
