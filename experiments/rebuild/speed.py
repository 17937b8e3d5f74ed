"""The table of what experiments/benchmarks/speed.py measured."""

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
