import gzip

import numpy as np
import pytest

import fedjax_act as fa
from fedjax_act.data.sources import idx

pytestmark = pytest.mark.quick

IMAGES = np.random.default_rng(0).integers(256, size=(12, 5, 4), dtype=np.uint8)
LABELS = np.uint8([9, 0, 0, 3, 0, 2, 7, 2, 5, 5, 0, 9])  # as Fashion-MNIST starts
TEST_LABELS = np.uint8([9, 2, 1, 1, 6, 1, 4, 6, 5, 7])


def write(folder, arrays=(IMAGES, LABELS, IMAGES[:10], TEST_LABELS), pack=bytes, suffix=""):
    folder.mkdir(parents=True, exist_ok=True)
    for name, array in zip(idx.FILES, arrays, strict=True):
        header = bytes([0, 0, 8, array.ndim]) + b"".join(n.to_bytes(4) for n in array.shape)
        (folder / (name + suffix)).write_bytes(pack(header + array.tobytes()))


@pytest.mark.parametrize(
    ("place", "pack", "suffix"),
    [("", gzip.compress, ".gz"), ("FashionMNIST/raw", bytes, ""), ("", bytes, ".gz")],
)
def test_the_files_packed_or_not(tmp_path, place, pack, suffix):
    write(tmp_path / place, pack=pack, suffix=suffix)
    dataset = fa.load_dataset("Fashion-MNIST", data_dir=tmp_path)
    np.testing.assert_array_equal(dataset.train["x"][..., 0], IMAGES)
    assert (dataset.test["y"][:3].tolist(), dataset.class_names[9]) == ([9, 2, 1], "Ankle boot")


@pytest.mark.parametrize(
    "pack", [lambda b: b[:-1], lambda b: gzip.compress(b)[:-9], lambda b: b"<"]
)
def test_a_damaged_file_is_named(tmp_path, pack):
    write(tmp_path, pack=pack)
    with pytest.raises(fa.InputError, match=r"Cannot read .*train-images"):
        fa.load_dataset("mnist", data_dir=tmp_path)


def whole_set(folder, starts, balanced):
    labels = np.arange(60_000) % 10 if balanced else np.arange(60_000) ** 2 % 10
    splits = [labels.astype(np.uint8), labels[:10_000].astype(np.uint8)]
    for own, start in zip(splits, starts, strict=True):
        own[:10] = list(map(int, start))
    write(folder, [array for own in splits for array in (own[:, None, None], own)])


def test_one_set_is_not_taken_for_the_other(tmp_path):
    whole_set(tmp_path, idx.RELEASES["fashion_mnist"].first_labels, balanced=True)
    with pytest.raises(fa.InputError, match='dataset="fashion_mnist"'):
        fa.load_dataset("mnist", data_dir=tmp_path)


def test_a_third_set_gets_no_false_advice_and_no_false_names(tmp_path):
    whole_set(tmp_path, ["9876543210"] * 2, balanced=True)
    with pytest.raises(fa.InputError, match="give that folder as `dataset`") as raised:
        fa.load_dataset("mnist", data_dir=tmp_path)
    assert "fashion" not in str(raised.value)
    with pytest.raises(fa.InputError, match="give that folder as `dataset`"):
        fa.load_dataset("fashion_mnist", data_dir=tmp_path)
    assert fa.load_dataset(tmp_path).class_names == tuple("0123456789")


def test_a_small_other_set_gets_no_false_names(tmp_path):
    write(tmp_path, (IMAGES, LABELS[::-1].copy()) * 2)
    with pytest.raises(fa.InputError, match="does not hold fashion_mnist"):
        fa.load_dataset("fashion_mnist", data_dir=tmp_path)


def test_a_failed_download_says_how_to_supply_the_file():
    with pytest.raises(fa.InputError, match=r"train-images-idx3-ubyte\.gz.*data_dir"):
        fa.load_dataset("mnist")


def test_mnist_in_another_order_is_mnist(tmp_path):
    labels = np.arange(10, dtype=np.uint8).repeat(idx.RELEASES["mnist"].class_sizes)
    write(tmp_path, [labels[:, None, None], labels] * 2)
    assert fa.load_dataset("mnist", data_dir=tmp_path, notify=pytest.fail).class_names[9] == "9"
