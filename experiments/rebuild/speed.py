"""The tables of what speed.py and gpu.py in experiments/benchmarks measured."""

from collections import defaultdict
from typing import Any

from experiments.rebuild.runs import Results, Rows

_NAMES = {
    "convnet4": "ConvNet4, batch 64",
    "resnet20": "ResNet20, batch 64",
    "mobilenetv2": "MobileNetV2, batch 64",
    "resnet18-gn": "ResNet18 with GroupNorm, batch 20",
    "mlp": "MLP, batch 10",
    "lenet": "LeNet, batch 64",
    "user-resnet": "A user's ResNet, batch 32",
    "user-cnn": "A user's 5x5 CNN, batch 10",
    "user-transformer": "A user's transformer, batch 32",
    "user-lstm": "A user's LSTM, batch 10",
    "many-clients": "Many small clients, batch 10",
    "vgg16-batch8": "VGG-16, batch 8",
}


def beside_pytorch(results: Results) -> Rows:
    """Returns a row for each workload. Where a cell has two figures, ours is the first."""
    measured = results.json("speed-cpu")["results"]
    rows = [
        [
            *("Workload", "Ours, images a second", "PyTorch", "Our lead", "Our lead in testing"),
            *("First round, seconds", "Peak memory, GB"),
        ]
    ]
    for workload, name in _NAMES.items():
        ours, theirs = (measured[workload]["sides"][side] for side in ("ours", "pytorch"))
        rows.append(
            [
                name,
                f"{ours['speed']:,.0f}",
                f"{theirs['speed']:,.0f}",
                f"**{ours['speed'] / theirs['speed']:.2f}**",
                f"{ours['test_speed'] / theirs['test_speed']:.2f}",
                f"{ours['first_round_seconds']:.0f} and {theirs['first_round_seconds']:.0f}",
                f"{ours['peak_gigabytes']:.1f} and {theirs['peak_gigabytes']:.1f}",
            ]
        )
    return rows


def on_an_h200(results: Results) -> Rows:
    """Returns a row for each workload that was measured, with PyTorch's fastest form."""
    sides: dict[str, dict[str, Any]] = defaultdict(dict)
    for key, figures in results.json("speed-h200")["results"].items():
        workload, _, side = key.partition(": ")
        sides[workload][side] = figures
    rows = [
        [
            *("Workload", "Ours, images a second", "PyTorch's loop", "PyTorch's best", "Its form"),
            *("Our lead", "Our lead over its whole rounds"),
        ]
    ]
    for workload, theirs in sides.items():
        ours = theirs.pop("ours")["speed"]
        speeds = {form: figures["speed"] for form, figures in theirs.items()}
        best = max(speeds, key=speeds.__getitem__)
        whole = max(figures["whole_round_speed"] for figures in theirs.values())
        shown = (f"{speed:,.0f}" for speed in (ours, speeds["loop"], speeds[best]))
        leads = f"**{ours / speeds[best]:.2f}**", f"{ours / whole:.2f}"
        rows.append([_NAMES[workload], *shown, best, *leads])
    return rows
