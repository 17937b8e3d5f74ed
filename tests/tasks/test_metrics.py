"""A task's metrics against scikit-learn's, however the samples are cut up."""

from functools import partial

import flax.linen as nn
import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics

import fedjax_act as fa
from fedjax_act.tasks.class_means import balanced_accuracy
from fedjax_act.tasks.evaluation import by_group, measure
from fedjax_act.tasks.groups import Groups
from fedjax_act.tasks.scores import Score, summarize
from fedjax_act.tasks.task import metrics_of
from tests.tasks.own_tasks import Ordinal, WithPrecision

pytestmark = pytest.mark.quick
RANDOM = np.random.default_rng(0)
DATA = {"x": RANDOM.normal(size=(53, 4)).astype(np.float32), "y": RANDOM.integers(4, size=53)}


class Identity(nn.Module):
    def __call__(self, x):
        return x


def expected(rows, weights=None):
    logits, labels = DATA["x"][rows], DATA["y"][rows]
    chosen = logits.argmax(1)
    chances = np.exp(logits) / np.exp(logits).sum(1, keepdims=True)
    among = partial(metrics.top_k_accuracy_score, labels, logits, labels=range(4))
    return {
        "loss": metrics.log_loss(labels, chances, labels=range(4), sample_weight=weights),
        "accuracy": metrics.accuracy_score(labels, chosen, sample_weight=weights),
        "top2_accuracy": among(k=2, sample_weight=weights),
        "top3_accuracy": among(k=3, sample_weight=weights),
        "balanced_accuracy": metrics.balanced_accuracy_score(labels, chosen, sample_weight=weights),
        "f1": metrics.f1_score(labels, chosen, average="macro", sample_weight=weights),
        "auc": metrics.roc_auc_score(labels, chances, multi_class="ovr", sample_weight=weights),
        "precision": metrics.precision_score(labels == 0, chosen == 0, sample_weight=weights),
    }


def test_counts_do_not_depend_on_the_batch_even_by_rounding():
    results = [
        fa.evaluate(Identity(), {}, DATA, batch_size=size, task=WithPrecision()) for size in (7, 53)
    ]
    for result in results:
        assert jax.tree.map(float, result) == pytest.approx(expected(slice(None)), rel=1e-5)
    for name in ("accuracy", "precision"):
        assert results[0][name] == results[1][name]


def test_a_root_is_taken_of_the_whole_mean():
    result = fa.evaluate(Identity(), {}, DATA, batch_size=10, task=Ordinal())
    rmse = metrics.root_mean_squared_error(DATA["y"], DATA["x"][:, 0])
    assert (result["rmse"], result["loss"]) == pytest.approx((rmse, rmse**2), rel=1e-5)


def scored(task, logits, labels, groups):
    measured = jax.device_get(measure(task, logits, labels))
    return by_group(metrics_of(task), measured, labels, groups)


def test_each_weighted_group_is_scored_by_itself():
    ids, weights = RANDOM.integers(2, size=53) * 2, RANDOM.uniform(0.1, 2, 53)
    values = scored(WithPrecision(), DATA["x"], DATA["y"], Groups(ids, weights, 3))
    for group in (0, 2):
        ours = {name: each[group] for name, each in values.items()}
        assert ours == pytest.approx(expected(ids == group, weights[ids == group]), rel=1e-5)
    assert all(np.isnan(each[1]) for each in values.values())


@given(st.integers(0, 10**6))
def test_a_weighting_scores_as_if_its_samples_of_weight_0_were_absent(seed):
    random = np.random.default_rng(seed)
    measured = jax.tree.map(np.array, measure(WithPrecision(), DATA["x"].round(), DATA["y"]))
    measured["loss"][0] = np.inf
    ids, weights = random.integers(6, size=53), random.uniform(0.1, 2, (3, 53))
    weights[random.random((3, 53)) < [[0.1], [0.5], [0.9]]] = 0
    known = metrics_of(WithPrecision())
    together = by_group(known, measured, DATA["y"], Groups(ids, weights, 6))
    for number, kept in enumerate(weights > 0):
        rows = jax.tree.map(lambda leaf, kept=kept: leaf[kept], measured)
        alone = by_group(known, rows, DATA["y"][kept], Groups(ids[kept], weights[number, kept], 6))
        for name, values in alone.items():
            np.testing.assert_allclose(together[name][number], values, atol=1e-6, err_msg=name)


@pytest.mark.filterwarnings("ignore::UserWarning")  # of classes that a group lacks
@given(st.integers(0, 10**6), st.sampled_from([2, 5]))
def test_ties_and_missing_classes_count_as_in_scikit_learn(seed, classes):
    random = np.random.default_rng(seed)
    kinds = random.normal(size=(4, classes)).astype(np.float32)
    logits, labels = kinds[random.integers(4, size=12)], random.integers(classes, size=12)
    ids = random.permutation(np.repeat([0, 1, 2], [2, 3, 7]))
    values = scored(fa.Classification(), logits, labels, Groups(ids, np.ones(12), 3))
    for group in range(3):
        truth, own = labels[ids == group], logits[ids == group].astype(float)
        chances = np.exp(own) / np.exp(own).sum(1, keepdims=True)
        areas = [np.nan]
        if len(set(truth)) > 1:
            areas = [metrics.roc_auc_score(truth == each, chances[:, each]) for each in set(truth)]
        assert [
            values[name][group] for name in ("balanced_accuracy", "f1", "auc")
        ] == pytest.approx(
            [
                metrics.balanced_accuracy_score(truth, own.argmax(1)),
                metrics.f1_score(truth, own.argmax(1), average="macro"),
                np.mean(areas),
            ],
            nan_ok=True,
        )


def test_a_negative_label_stays_in_its_own_group():
    groups = Groups(np.array([0, 0, 1, 1]), np.ones(4), 2)
    predicted, labels = np.array([0, 1, 0, 1]), np.array([0, 1, -1, 1])
    assert balanced_accuracy(predicted, labels, groups).tolist() == [1, 0.5]


def test_evaluate_works_under_vmap_and_grad():
    def scores(scale):
        return fa.evaluate(Identity(), {}, DATA | {"x": scale * DATA["x"]})

    both = jax.jit(jax.vmap(scores))(np.array([1.0, -1.0], np.float32))
    assert both["auc"][0] == pytest.approx(expected(slice(None))["auc"])
    assert both["auc"][1] != both["auc"][0]
    assert jax.grad(lambda scale: scores(scale)["loss"])(1.0) > 0


@given(st.lists(st.tuples(st.integers(0, 5), st.integers(0, 5)), min_size=1), st.booleans())
def test_the_first_best_round_is_picked_in_either_direction(values, higher_is_better):
    score = Score("m", higher_is_better, percent=False)
    lines = [
        {"round": round, "test_m": test, "validation_m": validation}
        for round, (test, validation) in enumerate(values, start=1)
    ]
    tests, validations = np.transpose(values)
    picked = validations.argmax() if higher_is_better else validations.argmin()
    assert summarize([*lines, {"round": len(lines) + 1}], [score], score) == {
        "score": "m",
        "by_clients": False,
        "final_m": tests[-1],
        "best_m": tests.max() if higher_is_better else tests.min(),
        "picked_round": picked + 1,
        "picked_m": tests[picked],
        "picked_validation_m": validations[picked],
    }
