"""Labels and clients' names that are no real ones are refused, and real ones are not."""

import numpy as np
import pytest

from tests.data.files import features, labelled_csv, load, refusal, write_leaf

pytestmark = pytest.mark.quick

MEASURED = ["0", "0.0", *(f"{n / 10}" for n in range(1, 50))] * 4


def test_measurements_are_refused_in_every_form(tmp_path):
    x, numbers = features(len(MEASURED)), np.array(MEASURED, float)
    refusal(labelled_csv(tmp_path / "a.csv", MEASURED), "row 4 has the label 0.1.*measurements")
    for source in ((x, numbers), (x, np.array(MEASURED)), write_leaf(tmp_path, x, numbers)):
        refusal(source, "has the label 0.1.*measurements")


@pytest.mark.parametrize(
    "labels",
    [
        ["0,5", "1,5", "2"] * 9,
        ["0.5", "1.5", "<0.1"] * 9,
        [f"{n / 10} kg" for n in range(30)] * 4,
        np.random.default_rng(0).normal(150, 30, 400).astype(int),
    ],
)
def test_other_measurements(labels, tmp_path):
    splits = ["train", "train", "test"] * 200
    refusal(labelled_csv(tmp_path / "a.csv", labels, split=splits[: len(labels)]), "measurements")


def test_grades_are_classes_once_they_are_stated(tmp_path):
    labels = ["0", "0.5", "0.50", "1"] * 5
    for source in (labelled_csv(tmp_path / "a.csv", labels), (features(20), np.float32(labels))):
        offered = refusal(source, "measurements")
        assert offered["task"] == "regression"
        data = load(source, classes=offered["classes"])
        assert data.class_names == ("0", "0.5", "1")
        assert np.bincount(data.train["y"]).tolist() == [4, 8, 4]


def test_equal_numbers_are_one_label(tmp_path):
    labels = ["1", "1.0", "01", "+1", "1e+00", "2", "2.00", "other"] * 5
    for source in (labelled_csv(tmp_path / "a.csv", labels), (features(40), np.array(labels))):
        data = load(source)
        assert data.class_names == ("1", "2", "other")
        assert np.bincount(data.train["y"]).tolist() == [20, 8, 4]


@pytest.mark.parametrize(
    ("common", "rare"),
    [
        *(("mild", each) for each in ("mild.", "Mild", "mi ld", "'mild'", "mild\u200b", "mild-")),
        *(("mild", each) for each in ("mlid", "mil", "milld", "milt", "NA", "<b>mild</b>")),
        *(("not sick", "not_sick"), ("dog", "dgo"), ("cat", "cats"), ("cat", "cat*")),
        *(("café", "cafe"), ("<=50K", "<=50K."), ("class 1", "class1"), ("A+", "A+.")),
    ],
)
def test_a_rare_near_spelling_is_refused_with_its_row(common, rare, tmp_path):
    labels = [common, "severe"] * 20
    labels[6] = rare
    path = labelled_csv(tmp_path / "a.csv", labels)
    refusal(path, "row 8 has the label")
    assert load(path, classes=[rare, "severe", common]).class_names == (rare, "severe", common)


@pytest.mark.parametrize(
    "labels", [["mild", "Mild", "severe"] * 9, ["Y", "N"] * 9 + ["y"], ["0", "1"] * 20 + ["l"]]
)
def test_the_offered_classes_insist(labels, tmp_path):
    path = labelled_csv(tmp_path / "a.csv", labels)
    assert set(load(path, **refusal(path, "has the label")).class_names) == set(labels)


@pytest.mark.parametrize(
    "names",
    [
        *("class1|class2", "A|a", "C|C++|C#", "A+|A-|A", "AB|AB-", "cat|car", "1.5T|3T"),
        *("typical|atypical", "male|female", "stage III|stage II", "type A|type B", "bear|pear"),
        *("<50K|>50K", "age<50|age>50", "HER2+|HER2-", "1-2|12-", "ALL|AML", "+|-|*", "30e1|30e2"),
    ],
)
@pytest.mark.parametrize("others", [2, 40])
def test_real_classes_raise_no_alarm_even_if_rare(names, others):
    first, *rest = names.split("|")
    labels = np.array([first] * 40 + rest * others)
    assert set(load((features(len(labels)), labels)).class_names) == {first, *rest}


def test_many_numbered_classes_with_a_long_tail_are_read():
    labels = np.repeat(np.arange(60), 1 + 200 // np.arange(1, 61) ** 2)
    assert len(load((features(len(labels)), labels)).class_names) == 60


@pytest.mark.parametrize(("name", "count"), [("dogs", 1), ("puppy", 5)])
def test_a_class_that_the_test_split_calls_otherwise(name, count, tmp_path):
    labels = ["cat", "dog"] * 4 + ["cat"] * 6 + [name] * count
    path = labelled_csv(tmp_path / "a.csv", labels, split=["train"] * 8 + ["test"] * (6 + count))
    offered = refusal(path, f"row 16 has the label '{name}', which no training sample has")
    assert load(path, **offered).class_names == ("cat", "dog", name)


@pytest.mark.parametrize("typed", ["boston", "Boston.", "Bostn"])
def test_a_client_that_is_typed_in_two_ways(typed, tmp_path):
    sites = ["Boston", "Paris", "site1", "site2"] * 20
    sites[4] = typed
    path = labelled_csv(tmp_path / "a.csv", [0, 1, 2, 3, 4] * 16, site=sites)
    refusal(path, f"row 6 has the client '{typed}', which is nearly 'Boston'")


def test_real_clients_with_like_names_stay_apart(tmp_path):
    sites = ["Iran"] * 300 + ["Iraq"] * 10 + ["aB", "Ab"] * 100
    path = labelled_csv(tmp_path / "a.csv", [0, 1] * 255, site=sites)
    assert set(load(path).client_names) == set(sites)


def test_small_clients_with_like_names_stay_apart(tmp_path):
    users = ["maria"] * 20 + ["mario"] * 4 + ["u1"] * 15 + ["u2"]
    data = load(labelled_csv(tmp_path / "a.csv", [0, 1] * 20, user=users))
    assert data.client_names == ("maria", "mario", "u1", "u2")


def test_how_an_accent_is_stored_changes_no_hold_out(tmp_path):
    sites = ["Zoé", "Paris"] * 20
    plain = load(labelled_csv(tmp_path / "a.csv", [0, 0, 1, 1] * 10, site=sites))
    sites[0:20:2] = ["Zoe\u0301"] * 10
    mixed = load(labelled_csv(tmp_path / "a.csv", [0, 0, 1, 1] * 10, site=sites))
    np.testing.assert_array_equal(mixed.in_train, plain.in_train)
