"""The tables about personal models: their accuracy beside PFLlib's, and their cost."""

import numpy as np

from experiments.rebuild.runs import Results, Rows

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
