"""Under privacy, one client's data changes neither the data's form nor any other's samples."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fedjax_act as fa
from fedjax_act.data.sources.in_memory import hold
from fedjax_act.data.sources.registry import read_dataset
from tests.data.files import (
    features,
    labelled_csv,
    load,
    write_csv,
    write_image,
    write_leaf,
    write_parquet,
)

pytestmark = pytest.mark.quick

CLASSES, Y = ("cat", "dog", "emu"), np.arange(20) % 2


def privately(source, **options):
    source = str(source) if hasattr(source, "__fspath__") else hold(source)[1]
    return read_dataset(source, len, private=True, **options)


def from_arrays(root, rows):
    clients, labels, x = map(np.array, zip(*rows, strict=True))
    arrays = {"x": x.reshape(-1, 2, 2), "y": labels, "client": clients}
    return arrays, {"input_range": (0, 1)}


def from_csv(root, rows):
    clients, labels, x = zip(*rows, strict=True)
    columns = dict(zip("abcd", np.transpose(x), strict=True))
    return write_csv(root / "a.csv", **columns, client=clients, label=labels), {}


def from_folders(root, rows):
    for number, (client, label, x) in enumerate(rows):
        pixels = np.uint8(x.reshape(2, 2).clip(0, 1) * 255)
        if x.max() > 255:
            pixels = np.uint16(x.reshape(2, 2))
        elif x.max() > 1:
            pixels = np.dstack([pixels, 0 * pixels, pixels // 2])
        write_image(root / client / label / f"{number}.png", pixels)
    return root, {"layout": "client/class", "input_range": (0, 4095)}


def trained_by(data, client):
    own = data.train["client"] == data.client_names.index(client)
    return data.train["x"][own].tolist(), data.train["y"][own].tolist()


@pytest.mark.parametrize("write", [from_arrays, from_csv, from_folders])
@given(
    name=st.sampled_from(["1", "25", "zoe"]),
    own=st.lists(st.tuples(st.sampled_from(CLASSES), st.sampled_from([0, 1, 9, 1e4])), max_size=6),
    seed=st.integers(0, 99),
)
def test_one_client_changes_nothing_for_the_others(tmp_path_factory, write, name, own, seed):
    random, others = np.random.default_rng(seed), ("2", "7", "30")
    rows = [(c, CLASSES[random.integers(1, 3)], random.random(4)) for c in others * 10]
    more = list(rows)
    for label, scale in own:
        more.insert(random.integers(len(more)), (name, label, random.random(4) * scale))
    read = []
    for each in (rows, more):
        source, options = write(tmp_path_factory.mktemp("private"), each)
        read.append(privately(source, classes=CLASSES, validation=0.3, **options))
    without, with_it = read
    assert without.class_names == with_it.class_names == CLASSES
    assert len({(data.train["x"].shape[1:], data.train["x"].dtype) for data in read}) == 1
    for client in others:
        assert trained_by(without, client) == trained_by(with_it, client)


def test_the_lottery_takes_a_fifth_whatever_the_labels_and_leaves_each_client_a_row():
    clients = np.repeat(np.arange(400), np.arange(400) % 20 + 1)
    x = features(len(clients))
    x[3, 0] = 10_000
    first, second = (
        privately({"x": x, "y": y, "client": clients}, classes=("0", "1"), validation=0.5)
        for y in (0 * clients, np.arange(len(x)) % 2)
    )
    np.testing.assert_array_equal(first.in_train, second.in_train)
    assert len(first.test["y"]) == pytest.approx((len(x) - 400) / 5, rel=0.05)
    assert len(np.unique(first.train["client"])) == 400


def test_a_sources_own_names_are_all_classes(tmp_path):
    write_parquet(tmp_path / "train.parquet", Y + 1, CLASSES)
    split = {"x": features(20), "y": Y + 1}
    by_hand = fa.Dataset(train=split, test=split, class_names=CLASSES)
    for source in (tmp_path, split | {"class_names": CLASSES}, by_hand):
        data = privately(source)
        assert (data.class_names, set(data.train["y"].tolist())) == (CLASSES, {1, 2})


@pytest.mark.parametrize(("dtype", "level"), [(np.uint8, 1), (bool, 255)])
def test_a_type_can_fix_the_range(dtype, level):
    assert privately((np.ones((20, 3, 3), dtype), Y), classes=("0", "1")).train["x"].max() == level


def test_image_files_are_in_colour_unless_they_are_stated_grey(tmp_path):
    for number in range(10):
        write_image(tmp_path / "cat" / f"{number}.png", np.zeros((4, 5), np.uint8))
    assert privately(tmp_path, classes=CLASSES).train["x"].shape[1:] == (4, 5, 3)
    assert privately(tmp_path, classes=CLASSES, sample_shape="4x5").train["x"].shape[3] == 1
    write_image(tmp_path / "dog/1.png", np.zeros((4, 5), np.uint16))
    with pytest.raises(fa.InputError, match=r"dog/1\.png .*--input-range"):
        privately(tmp_path, classes=CLASSES)


def table(labels=Y, **columns):
    return lambda root: labelled_csv(root / "a.csv", labels, **columns)


@pytest.mark.parametrize(
    ("write", "fix"),
    [
        (lambda root: (np.zeros((20, 3, 3)), Y), "--input-range"),
        (lambda root: (np.zeros((20, 3, 3), int), Y), "--input-range"),
        (lambda root: (features(20, 4), Y), "--sample-shape=4 or"),
        (lambda root: write_leaf(root, np.zeros((20, 784)), Y), "--sample-shape=28x28"),
        (lambda root: (features(20), 2 * Y), r"y_train\[1\] has the label 2, which is none"),
        (lambda root: load((features(20), Y)), "--public-data"),
        (table(source=["v1"] * 20), "--input-columns=mass,speed"),
        (table(file=["a.wav"] * 20), "--input-columns"),
        (table(split=["train"] * 20), "none is for testing"),
        (table([*Y[1:], ""], split=["train"] * 19 + ["test"]), "test has no labels"),
    ],
)
def test_what_only_the_values_could_settle_is_refused(write, fix, tmp_path):
    with pytest.raises(fa.InputError, match=fix):
        privately(write(tmp_path), classes=("0", "1"))


def test_the_classes_must_be_stated(tmp_path):
    with pytest.raises(fa.InputError, match="State them with --classes"):
        privately(table()(tmp_path))


def test_one_clients_validation_rows_do_not_spare_the_others(tmp_path):
    read = []
    for last in ("test", "val"):
        path = table(split=["train"] * 18 + ["test", last], client=["al"] * 19 + ["bo"])(tmp_path)
        read.append(privately(path, classes=("0", "1"), validation=0.3))
    assert trained_by(read[0], "al") == trained_by(read[1], "al")
