from dataclasses import replace

import hypothesis
import jax
import numpy as np
import pytest

from fedjax_act.data import cifar, download

jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_default_matmul_precision", "highest")  # A GPU's default is coarser.
hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=25
)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def no_real_download(monkeypatch, tmp_path):
    """CIFAR-10 is a miniature whose address is a closed port on this machine."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    archive = replace(cifar.CIFAR10.archive, url="http://127.0.0.1:0/cifar-10-binary.tar.gz")
    monkeypatch.setattr(
        cifar, "CIFAR10", replace(cifar.CIFAR10, archive=archive, records_per_file=4)
    )
    monkeypatch.setenv(download.CACHE_VARIABLE, str(tmp_path / "cache"))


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
