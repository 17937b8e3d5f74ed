"""The tables on Population Normalization's claims."""

import math

from experiments.rebuild.runs import Measure, Results, Rows, Scores, best, final, last
from experiments.rebuild.verdicts import CLAIM_HEADER, claim
from fedjax_act.report.published import published_settings

NAMES = {"pn": "PN", "bn": "BatchNorm", "gn": "GroupNorm"}
_NOISES = {"gaussian": "Gaussian", "uniform": "uniform"}
_SMALL, _LARGE = "claims/small-batch", "claims/large-batch"
_LESS_NOISE = "claims/large-batch-less-noise"
_COMPARABLE = 1.0  # points of accuracy


def accuracies(results: Results) -> Rows:
    def row(words: str, study: str, **options: str) -> list[str]:
        percents = [results.scores(measure, study, **options) for measure in (final, best)]
        losses = [results.scores(last(f"{m}_loss"), study, **options) for m in ("train", "test")]
        seeds = str(percents[0].interval.seeds)
        return [words, *(each.text() for each in percents), *(x.text(2) for x in losses), seeds]

    return [
        ["", "Final accuracy", "Best accuracy", "Training loss", "Test loss", "Seeds"],
        *(row(f"Batch 8, {name}", _SMALL, norm=norm) for norm, name in NAMES.items()),
        row("Batch 2,048, PN", _LARGE, norm="pn"),
        *(
            row(f"Batch 2,048, NPN, {name}, variance {variance}", study, norm="npn", noise=noise)
            for study, variance in ((_LARGE, 0.1), (_LESS_NOISE, 0.01))
            for noise, name in _NOISES.items()
        ),
    ]


def claims(results: Results) -> Rows:
    rows = [CLAIM_HEADER]
    for norm in ("bn", "gn"):
        pn, other = (results.scores(final, _SMALL, norm=each) for each in ("pn", norm))
        rows.append(claim(f"At batch 8, PN beats {NAMES[norm]}", "No figure", pn - other))
    return rows + _noise_claims(results, _LARGE)


def less_noise_claims(results: Results) -> Rows:
    return [CLAIM_HEADER, *_noise_claims(results, _LESS_NOISE)]


def _noise_claims(results: Results, study: str) -> Rows:
    def npn(measure: Measure, noise: str) -> Scores:
        return results.scores(measure, study, norm="npn", noise=noise)

    rows = []
    for metric, words, low, high in (
        ("train_loss", "training loss is above PN's", 0, math.inf),
        ("test_loss", "test loss is below PN's", -math.inf, 0),
    ):
        for noise, name in _NOISES.items():
            change = npn(last(metric), noise) - results.scores(last(metric), _LARGE, norm="pn")
            source = "Figure 3a" if noise == "gaussian" else "No figure"
            said = f"With {name} noise, NPN's {words}"
            rows.append(claim(said, source, change, low=low, high=high, digits=2))
    table = {p.config.noise: max(p.accuracies) for p in published_settings() if p.config.uses_pn}
    return [
        *rows,
        claim(
            f"Uniform noise is within {_COMPARABLE:g} point of Gaussian",
            f"{table['uniform'] - table['gaussian']:+.2f}",
            npn(final, "uniform") - npn(final, "gaussian"),
            low=-_COMPARABLE,
            high=_COMPARABLE,
            digits=2,
        ),
    ]


def rates(results: Results) -> Rows:
    tried = (0.004, 0.01, 0.025)
    tuning = [tuned(results, "claims/small-batch-rates", tried, norm=norm) for norm in NAMES]
    return [["Rates", *NAMES.values()], [", ".join(map(str, tried)), *tuning]]


def noise_probe(results: Results) -> Rows:
    variances = (0, 0.01, 0.1)

    def row(form: str, lr: float) -> list[str]:
        runs = (
            results.runs("claims/large-batch-noise", pn_form=form, lr=lr, noise_variance=variance)
            for variance in variances
        )
        return [f"`{form}`", str(lr), *(f"{final(*each):.1f}" for each in runs)]

    return [
        ["Form", "Rate", *(f"Variance {variance}" for variance in variances)],
        row("scaled", 0.1),
        row("scaled", 0.02),
        row("projected", 0.1),
    ]


def tuned(results: Results, study: str, rates: tuple[float, ...], **options: str) -> str:
    """Each rate's accuracy, with the best in bold."""
    scores = [final(*results.runs(study, lr=rate, **options)) for rate in rates]
    return ", ".join(f"**{each:.1f}**" if each == max(scores) else f"{each:.1f}" for each in scores)
