"""Which table goes where: each follows a comment with its name in a page of the docs."""

import re
from pathlib import Path

from experiments.rebuild import (
    activations,
    bench,
    clock,
    figure,
    flamby,
    full_size,
    noise,
    normalizations,
    personal,
    short_studies,
    speed,
    stages,
    text,
    verdicts,
)
from experiments.rebuild.runs import Results
from fedjax_act.errors import InputError

_TABLES = {
    "full-size": full_size.accuracies,
    "full-size-starts": full_size.starts,
    "full-size-devices": full_size.devices,
    "simulated-verdicts": verdicts.simulated,
    "speed-cpu": speed.beside_pytorch,
    "speed-h200": speed.on_an_h200,
    "bench-h100": bench.speeds,
    "activation-claims": activations.claims,
    "slow-training": activations.slow_training,
    "tuned-rates": activations.tuned_rates,
    "client-differences": activations.client_differences,
    "normalization-accuracies": normalizations.accuracies,
    "small-batch-rates": normalizations.rates,
    "noise-accuracies": noise.accuracies,
    "noise-claims": noise.claims,
    "npn-recipes": noise.recipes,
    "npn-elsewhere": noise.recipe_elsewhere,
    "every-model": short_studies.every_model,
    "niid-bench": short_studies.niid_bench,
    "pfllib": personal.beside_pfllib,
    "personal-accuracies": personal.accuracies,
    "personal-leads": personal.leads,
    "personal-times": personal.times,
    "personal-memory": personal.memory,
    "shakespeare": text.shakespeare,
    "banking77": text.banking77,
    "encoders": text.encoders,
    "text-speed": text.speeds,
    "model-versions": clock.versions,
    "clock-settings": clock.settings,
    "clock-times": clock.times,
    "clock-speeds": clock.speeds,
    "clock-population": clock.population,
    "flamby-heart": flamby.accuracies,
    "vgg-accuracies": short_studies.vgg_accuracies,
    "vgg-rates": short_studies.vgg_rates,
    "fine-tuning": short_studies.fine_tuning,
    "mimic-on-mnist": stages.mimic,
    "privacy-accuracies": stages.privacy_accuracies,
    "privacy-claims": stages.privacy_claims,
}
_PLACE = re.compile(r"^<!-- rebuilt: (\S+) -->\n(?:\|.*\n)*", re.MULTILINE)


def rebuilt_files(root: Path) -> dict[Path, bytes]:
    results = Results(root / "experiments" / "results")

    def table(place: re.Match[str]) -> str:
        if (name := place[1]) not in _TABLES:
            raise InputError(f"The docs ask for a table {name}, which nothing builds.")
        header, *rows = (f"| {' | '.join(row)} |\n" for row in _TABLES[name](results))
        rule = "|---" * (header.count(" | ") + 1) + "|\n"
        return f"<!-- rebuilt: {name} -->\n{header}{rule}{''.join(rows)}"

    pages = {path: path.read_text("utf-8") for path in sorted(root.glob("docs/**/*.md"))}
    return {
        path: _PLACE.sub(table, page).encode()
        for path, page in pages.items()
        if _PLACE.search(page)
    } | {root / "docs" / "activations.svg": figure.activation_curves(results)}
