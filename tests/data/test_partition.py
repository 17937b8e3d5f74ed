import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fedjax_act as fa
from fedjax_act.data.partition import class_counts

KEY = jax.random.key(0)
BALANCED = np.repeat(np.arange(10), 500)


def all_indices(clients):
    rows = zip(np.asarray(clients.indices), np.asarray(clients.sizes), strict=True)
    return np.sort(np.concatenate([row[:size] for row, size in rows]))


def shares(clients, labels):
    return class_counts(clients, labels, 10) / np.asarray(clients.sizes)[:, None]


def test_a_large_skewed_split_ends():
    labels = np.arange(60_000) % 10
    clients = fa.dirichlet_split(KEY, labels, clients=1000, alpha=0.1, min_size=40)
    assert set(clients.sizes.tolist()) == {60}
    np.testing.assert_array_equal(all_indices(clients), np.arange(60_000))


@pytest.mark.parametrize(("clients", "min_size", "most"), [(20, 10, 10), (101, 1, 100)])
def test_an_impossible_split_says_what_is_possible(clients, min_size, most):
    with pytest.raises(fa.InputError, match=f"at most {most} clients"):
        fa.dirichlet_split(KEY, np.arange(100) % 10, clients=clients, alpha=1, min_size=min_size)


@pytest.mark.parametrize("alpha", [0, -1, np.nan, np.inf])
def test_bad_alpha(alpha):
    with pytest.raises(fa.InputError, match="alpha"):
        fa.dirichlet_split(KEY, BALANCED, clients=2, alpha=alpha)


@pytest.mark.parametrize("alpha", [1e-320, 0.01, 0.1, 100, 1e30])
def test_sizes_stay_equal_when_classes_run_out(alpha):
    assert set(fa.dirichlet_split(KEY, BALANCED, clients=100, alpha=alpha).sizes.tolist()) == {50}


def test_1003_samples_among_7_clients():
    clients = fa.dirichlet_split(KEY, np.arange(1003) % 10, clients=7, alpha=0.1)
    np.testing.assert_array_equal(all_indices(clients), np.arange(1003))


@given(st.lists(st.integers(-3, 30), min_size=1, max_size=200), st.floats(-6, 4), st.data())
def test_every_sample_is_used_once(labels, log_alpha, data):
    count = data.draw(st.integers(1, len(labels)))
    clients = fa.dirichlet_split(KEY, labels, clients=count, alpha=10**log_alpha)
    np.testing.assert_array_equal(all_indices(clients), np.arange(len(labels)))
    assert len(clients.sizes) == count
    assert np.ptp(np.asarray(clients.sizes)) <= 1


@pytest.mark.parametrize("seed", range(5))
def test_alpha_sets_the_skew(seed):
    def top_share(alpha):
        clients = fa.dirichlet_split(jax.random.key(seed), BALANCED, clients=10, alpha=alpha)
        return shares(clients, BALANCED).max(axis=1).mean()

    assert top_share(0.01) > 0.5
    assert top_share(1000) < 0.15


@pytest.mark.parametrize("alpha", [0.01, 0.1, 1, 10])
def test_shares_have_the_dirichlet_multinomial_variance(alpha):
    labels = np.arange(200_000) % 10
    clients = fa.dirichlet_split(KEY, labels, clients=2000, alpha=alpha)
    before_classes_run_out = shares(clients, labels)[:1000]
    expected = 0.1 * 0.9 / 100 * (100 + 10 * alpha) / (1 + 10 * alpha)
    assert before_classes_run_out.var() == pytest.approx(expected, rel=0.05)


def test_the_key_decides_the_split():
    first, again, other = (
        fa.dirichlet_split(jax.random.key(seed), BALANCED, clients=10, alpha=1).indices
        for seed in (0, 0, 1)
    )
    np.testing.assert_array_equal(first, again)
    assert (first != other).mean() > 0.9
