"""What every side of a benchmark is given. Imports neither JAX nor PyTorch."""

import math
import os
import platform
import re
import resource
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import joblib
import numpy as np

# In the order in which layers run; kernels are [height, width, in, out] or [in, out].
Weights = list[np.ndarray]
Batch = tuple[np.ndarray, np.ndarray]  # uint8 images [n, 32, 32, 3], and labels

TEST_IMAGES = 1000


@dataclass(frozen=True, kw_only=True)
class Workload:
    """The paper's protocol, with a cohort and epochs small enough to repeat."""

    model: str
    act: str = "relu"
    dataset: str = "cifar10"  # or a file of images of the same shape
    data_dir: str | None = None
    device: str = "cpu"  # or "cuda"
    precision: str = "float32"
    width: int | None = None
    norm: str | None = None  # A peer has BatchNorm in place of PN.
    clients: int = 100
    cohort: int = 2
    partition: str = "iid"  # It costs what any other does, and shows learning within a few rounds.
    augment: bool = True
    epochs: int = 1
    batch_size: int = 64
    lr: float = 0.01
    lr_milestones: tuple[int, ...] = ()  # Only we and plain PyTorch follow them.
    momentum: float = 0.9
    weight_decay: float = 1e-4

    @property
    def pieces(self) -> tuple[int, ...]:
        """The sizes in which PyTorch may take a batch. BatchNorm needs it whole."""
        if self.model in ("convnet4", "lenet", "transformer"):
            return self.batch_size, 16
        return (self.batch_size,)

    def filling(self, cores: int) -> "Workload":
        """Returns this workload with the next cohort that gives each core as many clients."""
        cohort = cores * math.ceil(self.cohort / cores)
        return replace(self, cohort=cohort, clients=max(self.clients, cohort))


WORKLOADS = {
    "convnet4": Workload(model="convnet4", act="tanh"),
    "resnet20": Workload(model="resnet20"),
    "mobilenetv2": Workload(model="mobilenetv2", epochs=2),  # It is slow to start learning.
    "resnet18-gn": Workload(model="resnet18", norm="gn", batch_size=20),
    "mlp": Workload(model="mlp", cohort=20, batch_size=10),
    "lenet": Workload(model="lenet", cohort=20, lr=0.1),  # At 0.01, it needs more rounds to learn.
    "user-resnet": Workload(model="resnet8", batch_size=32),
    "user-cnn": Workload(model="cnn5x5", cohort=4, batch_size=10),
    "user-transformer": Workload(model="transformer", batch_size=32),
    "user-lstm": Workload(model="lstm", batch_size=10),
    # pfl-research's own CIFAR-10 benchmark.
    "many-clients": Workload(
        model="cnn",
        clients=1000,
        cohort=50,
        augment=False,
        batch_size=10,
        lr=0.1,
        momentum=0,
        weight_decay=0,
    ),
    # At a rate of 0.01, PyTorch's side stays at chance.
    "vgg16-batch8": Workload(model="vgg16", norm="pn", batch_size=8, lr=0.002),
}


@dataclass(frozen=True, kw_only=True)
class TorchSettings:
    processes: int = 1  # which share the cohort's clients
    threads: int | None = None  # of each process. None leaves them to PyTorch.
    channels_last: bool = False
    piece: int | None = None  # A batch's gradient is summed over pieces of this size.
    fused_sgd: bool = True  # False is `foreach`.
    compiled: bool = False
    graphs: bool = False  # whether a whole step is replayed as a CUDA graph
    stacked: int = 1  # clients side by side, under `torch.func.vmap`
    test_batch_size: int = 50
    test_compiled: bool = False

    def describe(self) -> str:
        """Returns the settings that differ from the defaults."""
        changed = asdict(self).items() - asdict(TorchSettings()).items()
        return " ".join(f"{name}={value}" for name, value in sorted(changed)) or "the defaults"


@dataclass(frozen=True, kw_only=True)
class Federation:
    """The data, its split and the starting weights."""

    train: Batch
    test: Batch
    holdings: list[np.ndarray]
    mean: tuple[float, ...]
    deviation: tuple[float, ...]
    weights: Weights | None  # None leaves them to the peer.


def load_federation(path: str) -> Federation:
    """Mapped into memory, so that a peer's processes share one copy."""
    return joblib.load(path, mmap_mode="c")


@dataclass(frozen=True, kw_only=True)
class RoundResult:
    images: int
    seconds: float
    clients: list[int] | None = None
    train_loss: float | None = None
    step_seconds: float | None = None  # of the bare steps, where a side tells them apart

    @property
    def speed(self) -> float:
        return self.images / (self.step_seconds or self.seconds)


def jax_on(device: str) -> dict[str, str]:
    """Returns the environment that holds JAX to one device, whose memory other sides share."""
    if device == "cpu":
        return {"JAX_PLATFORMS": "cpu"}
    return {
        "JAX_PLATFORMS": "cuda,cpu",
        "CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0],
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    }


def peak_gigabytes() -> float:
    # Linux's `ru_maxrss` would carry over the parent's peak.
    if (status := Path("/proc/self/status")).exists():
        return int(status.read_text().partition("VmHWM:")[2].split()[0]) * 1024 / 1e9
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e9  # macOS counts in bytes.


def describe_machine() -> str:
    info = Path("/proc/cpuinfo")
    found = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    processor = found[1] if found else platform.processor()
    return f"{processor}, {joblib.cpu_count()} cores, Python {platform.python_version()}"
