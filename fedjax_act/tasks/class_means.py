"""The metrics that count each class equally: balanced accuracy, macro F1 and AUC.

Each returns a value for every group, as scikit-learn would for that group's weighted samples.
"""

import numpy as np

from fedjax_act.tasks.groups import Groups, bin_sums, ratio


def balanced_accuracy(predicted: np.ndarray, labels: np.ndarray, groups: Groups) -> np.ndarray:
    """Returns the mean recall of the classes that occur among the labels."""
    owners, hits, labelled, _ = _count_by_class(predicted, labels, groups)
    return _mean_where_defined(ratio(hits, labelled), owners, groups.count)


def macro_f1(predicted: np.ndarray, labels: np.ndarray, groups: Groups) -> np.ndarray:
    """Returns the mean F1 of the classes that occur among the labels or the predictions."""
    owners, hits, labelled, chosen = _count_by_class(predicted, labels, groups)
    return _mean_where_defined(ratio(2 * hits, labelled + chosen), owners, groups.count)


def auc(logits: np.ndarray, labels: np.ndarray, groups: Groups) -> np.ndarray:
    """Returns the area under the ROC curve. Beyond two classes, each stands against the rest.

    A class is left out of a group that has none of it, or nothing else.
    """
    odds = np.array(logits.T, np.float64, order="C")  # A row for each class is faster to sort.
    odds[:, ~np.isfinite(odds).all(0)] = 0
    odds -= odds.max(0)
    np.exp(odds, out=odds)
    totals = odds.sum(0)
    classes = [1] if len(odds) == 2 else range(len(odds))
    areas = [_area(odds[each] / totals, labels == each, groups) for each in classes]
    owners = np.tile(np.arange(groups.count), len(areas))
    return _mean_where_defined(np.concatenate(areas, axis=-1), owners, groups.count)


def _area(scores: np.ndarray, is_positive: np.ndarray, groups: Groups) -> np.ndarray:
    """Returns the chance that a positive sample outranks a negative one. A tie counts half."""
    order = _by_group_and_score(scores, is_positive, groups)
    scores, places, groups = scores[order], np.flatnonzero(is_positive[order]), groups.take(order)
    ids, positives = groups.ids, groups.take(places)
    # For each place in the order, and for its end, the weight of the negative samples before it.
    before = np.zeros((*groups.weights.shape[:-1], len(order) + 1))
    before[..., 1:] = groups.weights
    before[..., 1 + places] = 0
    before.cumsum(axis=-1, out=before)
    at_groups = before[..., np.searchsorted(ids, np.arange(groups.count + 1))]

    # A level is a stretch of samples with the same group and score.
    starts_level = (scores[1:] != scores[:-1]) | (ids[1:] != ids[:-1])
    borders = np.flatnonzero(np.concatenate([[True], starts_level, [True]]))
    ends = np.searchsorted(borders, places, side="right")
    halfway = (before[..., borders[ends - 1]] + before[..., borders[ends]]) / 2

    outranked = positives.weights * (halfway - at_groups[..., positives.ids])
    pairs = bin_sums(positives.ids, positives.weights, groups.count) * np.diff(at_groups)
    return ratio(bin_sums(positives.ids, outranked, groups.count), pairs)


def _by_group_and_score(scores: np.ndarray, is_positive: np.ndarray, groups: Groups) -> np.ndarray:
    """Returns the order of the samples. It may leave out the groups that have no positive one."""
    if groups.count == 1:
        return np.argsort(scores)
    has_positives = np.bincount(groups.ids[is_positive], minlength=groups.count) > 0
    kept = np.flatnonzero(has_positives[groups.ids])
    order = kept[np.argsort(scores[kept])]
    ids = groups.ids[order].astype(np.min_scalar_type(groups.count))  # Short ones sort by radix.
    return order[np.argsort(ids, kind="stable")]


def _count_by_class(
    predicted: np.ndarray, labels: np.ndarray, groups: Groups
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Lists the pairs of a group and a class. Of a vast table, it lists only those that occur.

    Returns each pair's group, and the weight of its samples that are rightly predicted as the
    class, that are labelled as it, and that are predicted as it.
    """
    numbers = np.concatenate([labels, predicted], dtype=np.int64)
    numbers -= numbers.min(initial=0)  # A label that the model lacks may be negative.
    classes = int(numbers.max(initial=0)) + 1
    keys = np.concatenate([groups.ids, groups.ids], dtype=np.int64) * classes + numbers
    if groups.count * classes <= len(keys):
        pairs, pair_of = np.arange(groups.count * classes), keys
    else:
        pairs, pair_of = np.unique(keys, return_inverse=True)
    of_label, of_prediction = pair_of[: len(labels)], pair_of[len(labels) :]
    return (
        pairs // classes,
        bin_sums(of_label, groups.weights * (predicted == labels), len(pairs)),
        bin_sums(of_label, groups.weights, len(pairs)),
        bin_sums(of_prediction, groups.weights, len(pairs)),
    )


def _mean_where_defined(values: np.ndarray, owners: np.ndarray, count: int) -> np.ndarray:
    defined = ~np.isnan(values)
    sums = bin_sums(owners, np.where(defined, values, 0), count)
    return ratio(sums, bin_sums(owners, defined, count))
