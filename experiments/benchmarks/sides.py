"""Starting each simulator in the surroundings that suit it."""

import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path

from worker import Worker
from workload import TorchSettings, Workload, jax_on

PACKAGES = {"pytorch": "torch", "pfl": "pfl", "flower": "flwr", "fedjax": "fedjax"}

# Without these, glibc returns each large array to the system, and it must be faulted in again.
_KEEP_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**32)}
_JAX = jax_on("cpu")
# Several sides may compile at once, and each would start a compiler for every core.
_FEW_COMPILERS = {"TORCHINDUCTOR_COMPILE_THREADS": "4"}
# Ray contacts cloud metadata addresses and a public one, so Flower gets nothing but loopback.
_LOOPBACK_UP = """
import fcntl, os, socket, struct, sys
fcntl.ioctl(socket.socket(), 0x8914, struct.pack("16sH22x", b"lo", 1))  # SIOCSIFFLAGS, IFF_UP
os.execv(sys.argv[1], sys.argv[1:])
"""
_ISOLATED = ("unshare", "--map-root-user", "--net", sys.executable, "-c", _LOOPBACK_UP)
_QUIET_FLOWER = {
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "FLWR_LOG_LEVEL": "ERROR",
    "FLWR_TELEMETRY_ENABLED": "0",
    "PYTHONPATH": str(Path(__file__).parent),
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
}


def start_ours(workload: Workload, *, started: bool = True) -> Worker:
    ours = Worker("ours", workload, environment=jax_on(workload.device))
    if started:
        ours("start")
    return ours


def start_earlier(workload: Workload, checkout: Path) -> Worker:
    """Starts another version of this project, by way of its own benchmark."""
    script = str(checkout / "experiments/benchmarks/worker.py")
    environment = _JAX | {"PYTHONPATH": str(checkout)}
    earlier = Worker("ours", workload, environment=environment, script=script)
    earlier("start")
    return earlier


def start_peer(
    name: str, workload: Workload, federation: str, settings: TorchSettings, out: Path
) -> Worker:
    """Starts another simulator. What `torch.compile` makes is kept under `out`."""
    arguments = f"peer_{name}", workload, federation, settings
    if name != "flower":
        return Worker(*arguments, environment=_for_peers(out))
    home = Path(federation).parent
    (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    environment = _for_peers(out) | _QUIET_FLOWER | {"HOME": str(home)}
    return Worker(*arguments, environment=environment, prefix=_ISOLATED)


def start_pytorch_trials(workload: Workload, federation: str, out: Path) -> Worker:
    arguments = workload, federation, TorchSettings(threads=1)
    return Worker("pytorch_trials", *arguments, environment=_for_peers(out))


def _for_peers(out: Path) -> dict[str, str]:
    cache = {"TORCHINDUCTOR_CACHE_DIR": str(out.resolve() / "torch-cache")}
    return _KEEP_MEMORY | _JAX | _FEW_COMPILERS | cache


def obstacle(name: str, workload: Workload) -> str | None:
    """Returns why this peer cannot run this workload here, or None if it can."""
    if importlib.util.find_spec(PACKAGES[name]) is None:
        return 'it is not installed. Run: pip install -e ".[bench]"'
    if name == "fedjax" and workload.model not in ("convnet4", "cnn"):
        return "it is set up only for convnet4 and many-clients."
    if name == "flower" and not _can_isolate():
        return "no network namespace can be made here, and Ray must not start outside one."
    return None


def describe_device(device: str | None = None) -> str:
    """Returns the name of a device, or of JAX's own choice. Another process asks, and frees it."""
    program = [sys.executable, "-c", "import jax; print(jax.devices()[0].device_kind)"]
    environment = os.environ | (jax_on(device) if device else {})
    asked = subprocess.run(program, env=environment, capture_output=True, text=True)
    name = asked.stdout.strip()
    if asked.returncode or (device == "cuda" and name == "cpu"):
        sys.exit(f"{asked.stderr[-1000:]}JAX finds no {device or 'working'} device.")
    return name


def _can_isolate() -> bool:
    if not shutil.which("unshare"):
        return False
    probe = subprocess.run([*_ISOLATED, sys.executable, "-c", ""], capture_output=True)
    return probe.returncode == 0
