"""The tables about personal models: their accuracy beside PFLlib's, their best layers, and cost."""

import numpy as np

from experiments.rebuild.runs import Results, Rows, final, picked_rate

_NAMES = {
    "local": "`local`",
    "lgfedavg": "LG-FedAvg",
    "fedbabu": "FedBABU",
    "fedproto": "FedProto",
    "fedper": "FedPer",
    "ditto": "Ditto",
    "fedrep": "FedRep",
    "perfedavg": "Per-FedAvg",
    "apfl": "APFL",
    "moon": "MOON",
    "pfedme": "pFedMe",
}
# From docs/benchmark.html of TsingZ0/PFLlib, at commit d832e76f.
_PFLLIB = {"fedper": 97.44, "ditto": 97.47, "fedrep": 97.56, "fedproto": 97.40}
_STUDY = "claims/personal"
_COMPARED = {"fedavg": "FedAvg", "ditto": "Ditto", "fedrep": "FedRep"}
_LAYERS = {
    "ReLU": {"act": "relu", "norm": "none"},
    "Tanh": {"act": "tanh", "norm": "none"},
    "HardTanh": {"act": "hardtanh", "norm": "none"},
    "ReLU, BatchNorm": {"act": "relu", "norm": "bn"},
    "ReLU, GroupNorm": {"act": "relu", "norm": "gn"},
    "ReLU, PN": {"act": "relu", "norm": "pn"},
}
_LEADS = {
    "Tanh minus ReLU": ("Tanh", "ReLU"),
    "HardTanh minus ReLU": ("HardTanh", "ReLU"),
    "BatchNorm minus none": ("ReLU, BatchNorm", "ReLU"),
    "GroupNorm minus none": ("ReLU, GroupNorm", "ReLU"),
    "PN minus none": ("ReLU, PN", "ReLU"),
    "PN minus BatchNorm": ("ReLU, PN", "ReLU, BatchNorm"),
    "PN minus GroupNorm": ("ReLU, PN", "ReLU, GroupNorm"),
}


def accuracies(results: Results) -> Rows:
    results = results.by_clients(_STUDY)

    def cell(**setting: str) -> str:
        rate = picked_rate(results.runs(_STUDY, **setting)[0])
        return f"{results.scores(final, _STUDY, **setting).text()} ({rate})"

    return [
        ["", *_COMPARED.values()],
        *(
            [name, *(cell(algorithm=algorithm, **layers) for algorithm in _COMPARED)]
            for name, layers in _LAYERS.items()
        ),
    ]


def leads(results: Results) -> Rows:
    results = results.by_clients(_STUDY)

    def cell(algorithm: str, pair: tuple[str, str]) -> str:
        one, other = (
            results.scores(final, _STUDY, algorithm=algorithm, **_LAYERS[name]) for name in pair
        )
        return (one - other).as_lead()

    return [
        ["", *_COMPARED.values()],
        *([name, *(cell(each, pair) for each in _COMPARED)] for name, pair in _LEADS.items()),
    ]


def beside_pfllib(results: Results) -> Rows:
    rows = [["", "Mean of the clients", "All test images", "PFLlib's", "Difference"]]
    for name, theirs in _PFLLIB.items():
        [run] = results.runs("pfllib", algorithm=name)
        assert run.clients is not None
        scores = run.clients.scores["accuracy"]
        pooled = np.average(scores, weights=run.clients.counts["test_samples"])
        figures = (f"{each:.2f}" for each in (scores.mean(), pooled, theirs))
        rows.append([_NAMES[name], *figures, f"{pooled - theirs:+.2f}"])
    return rows


def times(results: Results) -> Rows:
    measured = results.json("personal-cpu")["results"]["rounds"]
    names = [name for name in _NAMES if name in measured]
    return [
        ["", *(_NAMES[name] for name in names)],
        ["Passes", *(str(measured[name]["passes"]) for name in names)],
        ["Time over FedAvg's", *(f"{measured[name]['over_fedavg']:.2f}" for name in names)],
    ]


def memory(results: Results) -> Rows:
    measured = results.json("personal-cpu")["results"]["memory"]
    return [
        ["", "Peak memory, GB", "Beyond the clients' weights"],
        *(
            [
                name.capitalize(),
                f"{run['peak_gb']:.2f}",
                f"{run['peak_gb'] - run['weights_gb']:.2f}",
            ]
            for name, run in measured.items()
        ),
    ]
