"""The tables on Population Normalization and its rivals at small batches."""

from functools import partial

from experiments.rebuild.runs import Results, Rows, best, final
from experiments.rebuild.verdicts import judged

NAMES = {
    "pn": "PN",
    "bn": "BatchNorm",
    "fixbn": "FixBN",
    "gn": "GroupNorm",
    "ws": "Weight standardisation",
}
BATCHES = (8, 2)
RATES = (0.0016, 0.004, 0.01, 0.025)


def accuracies(results: Results) -> Rows:
    scores = partial(results.scores, study="claims/small-batch")

    def accuracy(norm: str, batch: int) -> str:
        last, highest = (scores(each, norm=norm, batch_size=batch) for each in (final, best))
        return f"{last.text()} ({highest.interval.mean:.1f})"

    def lead(norm: str, batch: int) -> str:
        pn, rival = (scores(final, norm=each, batch_size=batch) for each in ("pn", norm))
        return "" if norm == "pn" else judged(pn - rival)

    def row(norm: str) -> list[str]:
        cells = [cell(norm, batch) for batch in BATCHES for cell in (accuracy, lead)]
        return [NAMES[norm], *cells, accuracy(norm, 1) if norm == "pn" else ""]

    header = [words for batch in BATCHES for words in (f"Batch {batch}", "PN is ahead")]
    return [["", *header, "Batch 1"], *map(row, NAMES)]


def rates(results: Results) -> Rows:
    cell = partial(tuned, results, "claims/small-batch-rates", RATES)
    forms = [f"`{form}`: {cell(batch_size=1, pn_form=form)}" for form in ("projected", "scaled")]
    return [
        [f"At rates {', '.join(map(str, RATES))}", *NAMES.values()],
        *([f"Batch {b}", *(cell(norm=norm, batch_size=b) for norm in NAMES)] for b in BATCHES),
        ["Batch 1", "; ".join(forms), *[""] * (len(NAMES) - 1)],
    ]


def tuned(results: Results, study: str, rates: tuple[float, ...], **options: str | int) -> str:
    """Each rate's accuracy, with the best in bold."""
    scores = [final(*results.runs(study, lr=rate, **options)) for rate in rates]
    return ", ".join(f"**{each:.1f}**" if each == max(scores) else f"{each:.1f}" for each in scores)
