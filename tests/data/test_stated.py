"""Stated classes and ranges, and what is kept of data in memory."""

from dataclasses import replace

import numpy as np
import pytest

import fedjax_act as fa
from fedjax_act.data.dataset import checksum
from fedjax_act.data.sources.in_memory import hold
from fedjax_act.data.sources.registry import is_cifar, read_dataset, source_of
from fedjax_act.data.sources.stated import check_classes, check_input_range
from tests.data.files import features, labelled_csv, load, refusal, write_image

pytestmark = pytest.mark.quick

Y = np.arange(20) % 2


@pytest.mark.parametrize(
    ("check", "value", "expected"),
    [
        *(
            (check_classes, v, ("b", "a"))
            for v in ("b a", "b, a", ["b,a"], ["b,", "a"], ("b", "a"))
        ),
        *((check_classes, v, ("0", "1", "2")) for v in (3, "3", ["3"], np.arange(3.0), range(3))),
        (check_classes, "ankle boot,bag", ("ankle boot", "bag")),
        *((check_input_range, v, (0, 255)) for v in ("0,255", "0 255", ["0", "255"], [(0, 255)])),
        (check_input_range, np.array([[-1, 1], [0, 9]]), (-1, 1, 0, 9)),
        *((check, v, ()) for check in (check_classes, check_input_range) for v in ((), [], None)),
    ],
)
def test_what_is_stated_in_any_form(check, value, expected):
    assert check("flag", value) == check("flag", expected) == expected


@pytest.mark.parametrize(
    ("check", "value"),
    [
        *((check_classes, v) for v in (1, "cat", "a,a", ["a", ""], {"a", "b"}, 2.5, True)),
        *((check_input_range, v) for v in (255, "1,0", "0,inf", "0,1,2", "low high")),
    ],
)
def test_what_cannot_be_stated(check, value):
    with pytest.raises(fa.InputError, match=r"^flag "):
        check("flag", value)


def test_classes_keep_their_order_and_need_no_sample(tmp_path):
    path = labelled_csv(tmp_path / "a.csv", ["cat", "dog"] * 5)
    data = load(path, classes="emu dog cat")
    assert (data.class_names, data.test["y"].tolist().count(2)) == (("emu", "dog", "cat"), 1)
    np.testing.assert_array_equal(data.train["y"], np.array([2, 1] * 5)[data.in_train])
    refusal(path, "row 3 has the label 'dog', which is none of the classes", classes="cat emu")


@pytest.mark.parametrize(("classes", "first"), [("dog cat", 1), ("1 0", 1), (5, 0)])
def test_classes_stand_for_a_sources_names_or_its_numbers(classes, first):
    arrays = {"x": features(20), "y": Y, "x_test": features(4), "y_test": Y[:4]}
    arrays["class_names"] = ["cat", "dog"]
    for kept in (hold(arrays)[1], load(arrays)):
        data = read_dataset(kept, len, classes=check_classes("", classes))
        assert data.test["y"].tolist() == [first, 1 - first] * 2


def test_pixels_are_clipped_to_the_range(tmp_path):
    pixels, news = np.uint16([[0, 20, 100, 4000]] * 3), []
    for name in ("a/1.png", "a/2.png", "b/1.png", "b/2.png"):
        write_image(tmp_path / name, pixels)
    for source in (tmp_path, (np.stack([pixels] * 20), Y)):
        data = fa.load_dataset(source, input_range="0,100", notify=news.append)
        assert data.train["x"][0, 0, :, 0].tolist() == [0, 51, 255, 255]
        assert "25% of the values are clipped" in " ".join(news)
        news.clear()


def test_features_keep_their_values_and_need_a_fitting_range():
    source = ((features(20), Y),) * 2
    data = load(source, input_range=[(0, 1)] * 3)
    np.testing.assert_array_equal(data.train["x"], np.float32(features(20)))
    refusal(source, "2 pairs, but a row has 3 features", input_range=[(0, 1)] * 2)


def test_held_arrays_are_named_by_their_contents_and_read_with_the_options():
    x = features(20, 6)
    name, kept = hold((x, Y))
    assert name == hold((x.copy("F"), Y.tolist()))[0] != hold((x + 1, Y))[0]
    assert read_dataset(kept, len, sample_shape="2x3").train["x"].shape == (16, 2, 3, 1)
    data = load((x, Y))
    assert hold(data)[0] == f"<in memory {checksum(data)[-8:]}>"
    assert read_dataset(data, len, sample_shape="2x3").train["x"].shape == (16, 2, 3, 1)


def test_only_an_unchanged_public_set_is_public():
    digits = load("digits")
    changed = replace(digits, train=digits.train | {"x": digits.train["x"] // 2})
    public = [
        source_of(hold(each)[0]).is_public for each in (digits, changed, load((features(20), Y)))
    ]
    assert public == [True, False, False]
    names = ["cifar100", "tfds:cifar10:3.0.2", "tfds:cifar10_1", "mnist", "cifar10.npz"]
    assert list(map(is_cifar, names)) == [True, True, False, False, False]
    assert [source_of(name).is_public for name in names] == [True] * 4 + [False]
