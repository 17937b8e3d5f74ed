"""The tables of one seed on the docs' other pages."""

from functools import partial

from experiments.rebuild.normalizations import NAMES, tuned
from experiments.rebuild.runs import Results, Rows, best, final, last

_ON_VGG = {norm: NAMES[norm] for norm in ("pn", "bn", "gn")}


def every_model(results: Results) -> Rows:
    norms = ("none", "bn", "gn", "ln", "pn", "npn")

    def row(model: str) -> list[str]:
        return [results.scores(final, "every-model", model=model, norm=n).text(0) for n in norms]

    names = ("ConvNet4", "ResNet20", "VGG-16", "MobileNetV2")
    rows = [[name, *row(name.lower().replace("-", ""))] for name in names]
    return [["", *(f"`{norm}`" for norm in norms)], *rows]


def niid_bench(results: Results) -> Rows:
    def ours(algorithm: str) -> list[str]:
        return [results.scores(m, "niid-bench", algorithm=algorithm).text(2) for m in (best, final)]

    published = {"FedAvg": "88.09 ± 0.29", "SCAFFOLD": "88.44 ± 0.25"}
    return [
        [
            "",
            "Ours, best round",
            "Ours, last round",
            "Best round in Flower's `baselines/niid_bench`",
        ],
        *([name, *ours(name.lower()), theirs] for name, theirs in published.items()),
    ]


def fine_tuning(results: Results) -> Rows:
    def row(words: str, init: str | None) -> list[str]:
        scores = partial(results.scores, final, "claims/fine-tuning", init=init)
        return [words, *(scores(optimizer=name).text() for name in ("sgd", "adam"))]

    return [
        ["Final accuracy", "The paper's SGD, at 0.01", "Adam, at 0.001"],
        row("From scratch", None),
        row("From ImageNet's weights", "hf:timm/resnet18.a1_in1k"),
    ]


def vgg_accuracies(results: Results) -> Rows:
    def row(words: str, study: str, norms: tuple[str, ...]) -> list[str]:
        [pn] = results.runs(study, norm="pn")
        return [
            words,
            *(results.scores(final, study, norm=n).text() if n in norms else "" for n in _ON_VGG),
            *(
                ", ".join(f"{last(f'residual_{h}_{which}')(pn):.2f}" for which in ("median", "max"))
                for h in ("h1", "h2")
            ),
        ]

    federated = "Federated: alpha 0.1, batch 8, 5 of 200 clients for 600 rounds"
    return [
        ["", *_ON_VGG.values(), r"PN's \|h1\|: median, largest", r"PN's \|h2\|"],
        row("Centralized: 5 epochs at batch 32", "pn-study/centralized", ("pn", "bn")),
        row(federated, "pn-study/federated", tuple(_ON_VGG)),
    ]


def vgg_rates(results: Results) -> Rows:
    def row(training: str, rates: tuple[float, ...], *arms: tuple[str, str]) -> list[str]:
        study = f"pn-study/tune-{training.lower()}"
        cells = [tuned(results, study, rates, norm=norm, pn_form=form) for norm, form in arms]
        return [training, ", ".join(map(str, rates)), *cells, *[""] * (4 - len(cells))]

    arms = [*((norm, "projected") for norm in _ON_VGG), ("pn", "scaled")]
    return [
        ["", "Rates", *_ON_VGG.values(), "PN, `scaled`"],
        row("Centralized", (0.01, 0.02, 0.05), *arms[:2]),
        row("Federated", (0.004, 0.01, 0.025), *arms),
    ]
