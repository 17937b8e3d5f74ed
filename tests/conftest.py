import os
from dataclasses import replace
from types import SimpleNamespace

import hypothesis
import jax
import numpy as np
import pooch
import pytest

from fedjax_act.cli.main import execute
from fedjax_act.data.sources import cifar, download, idx
from fedjax_act.nn.kernels import build

# Most of the tests' time is compilation, and XLA's older loop emitters take a third as long.
if jax.__version_info__ < (0, 11) and "XLA_FLAGS" not in os.environ:
    os.environ["XLA_FLAGS"] = "--xla_cpu_use_fusion_emitters=false"
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # The workers share a GPU.
jax.config.update("jax_numpy_rank_promotion", "raise")
hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=25
)
hypothesis.settings.load_profile("seeded")
pytest.register_assert_rewrite("tests.runs")


@pytest.fixture(scope="session", autouse=True)
def shared_compilations(tmp_path_factory, worker_id):
    """The test workers and the processes that they start compile each program once."""
    own = tmp_path_factory.getbasetemp()
    shared = own if worker_id == "master" else own.parent
    settings = {
        "jax_compilation_cache_dir": str(shared / "compiled"),
        "jax_persistent_cache_min_compile_time_secs": 0.05,
        "jax_disable_most_optimizations": True,  # The README's run still has them.
        "jax_default_matmul_precision": "highest",  # A GPU's default is coarser.
    }
    with pytest.MonkeyPatch.context() as patch:
        for name, value in settings.items():
            jax.config.update(name, value)
            patch.setenv(name.upper(), str(value))
        patch.setenv(download.CACHE_VARIABLE, str(own / "cache"))  # Not the user's bench results.
        if not os.environ.get(build.FOLDER_VARIABLE):
            patch.setenv(build.FOLDER_VARIABLE, str(shared / "kernels"))
        yield


@pytest.fixture(autouse=True)
def no_real_download(monkeypatch, tmp_path):
    """Each CIFAR is a miniature and each address is a closed port on this machine."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    for name, layout in cifar.LAYOUTS.items():
        miniature = replace(
            layout,
            archive=replace(layout.archive, url=f"http://127.0.0.1:0/{layout.archive.name}"),
            train_files=dict.fromkeys(layout.train_files, 20 // len(layout.train_files)),
            test_files=dict.fromkeys(layout.test_files, 4),
        )
        monkeypatch.setitem(cifar.LAYOUTS, name, miniature)
    for name, release in idx.RELEASES.items():
        monkeypatch.setitem(idx.RELEASES, name, replace(release, address="http://127.0.0.1:0"))
    monkeypatch.setattr(pooch.core, "time", SimpleNamespace(sleep=lambda _: None))  # between tries
    monkeypatch.setenv(download.CACHE_VARIABLE, str(tmp_path / "cache"))


@pytest.fixture(scope="module", params=["compiled", "jax"])
def either_path(request):
    if request.param == "compiled" and jax.default_backend() != "cpu":
        pytest.skip("an accelerator has only the one path")
    with build.kernel_choice(request.param):
        yield request.param


@pytest.fixture(scope="session")
def stripes(tmp_path_factory):
    """An .npz of 3x3 images whose class is the row that is bright. Quick to compile and learn."""
    random = np.random.default_rng(0)
    arrays = {"class_names": np.array(["top", "middle", "bottom"])}
    for split, count in (("train", 603), ("test", 50)):
        labels = random.integers(3, size=count)
        images = random.integers(100, size=(count, 3, 3), dtype=np.uint8)
        images[np.arange(count), labels] += 150
        arrays |= {f"x_{split}": images, f"y_{split}": labels}
    path = tmp_path_factory.mktemp("data") / "stripes.npz"
    np.savez(path, **arrays)
    return path


@pytest.fixture(scope="session")
def small(stripes):
    """The flags of a run with every kind of state, whose cohort of 5 suits no device count."""
    return [
        *("--preset=quick", f"--dataset={stripes}", "--model=convnet3", "--width=4"),
        *("--act=Tanh", "--keep-momentum", "--rounds=6", "--eval-every=2", "--lr-milestones=4"),
    ]


@pytest.fixture(scope="session")
def finished(small, shared_compilations, tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    assert execute(["run", *small, f"--out={folder}"]) == 0
    return folder
