"""The built-in selections, against their chances in closed form and plain loops."""

import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fedjax_act as fa
from fedjax_act.federated.selection import one_eligible

pytestmark = pytest.mark.quick
DRAWS = 20_000


def request_for(count, sizes, key, round=0, busy=()):
    sizes = jnp.asarray(sizes)
    return fa.Request(
        count=count,
        sizes=sizes,
        key=key,
        round=jnp.asarray(round),
        clock=jnp.zeros(()),
        _seen=jnp.arange(len(sizes)),
        _can_work=lambda ids: sizes[ids] > 0,
        _busy=jnp.asarray(busy, int),
    )


def chances(draw, count, sizes, **more):
    """The share of many draws in which each client is chosen."""
    keys = jax.random.split(jax.random.key(0), DRAWS)
    ids = jax.jit(jax.vmap(lambda key: draw(request_for(count, sizes, key, **more))))(keys)
    return np.bincount(np.asarray(ids).ravel() + 1, minlength=len(sizes) + 1)[1:] / DRAWS


def exact_chances(weights, count, then=lambda drawn: drawn):
    """Of drawing one after another, each in proportion to its weight among those that are left."""
    shares = np.zeros(len(weights))
    for drawn in itertools.permutations(np.flatnonzero(weights), count):
        taken = np.asarray(weights, float)[list(drawn)]
        chance = np.prod(taken / (np.sum(weights) - taken.cumsum() + taken))
        shares[list(then(drawn))] += chance
    return shares


def first_state(selection, sizes, seconds=None):
    sizes = jnp.asarray(sizes)
    seconds = jnp.ones(len(sizes)) if seconds is None else jnp.asarray(seconds, float)
    return selection.init(fa.Population(sizes=sizes, samples=2 * sizes, seconds=seconds))


def feedback(round, clients, losses, seconds=1.0):
    losses = jnp.asarray(losses, float)
    return fa.Feedback(
        clients=jnp.asarray(clients),
        replied=~jnp.isnan(losses),
        losses=losses,
        seconds=jnp.broadcast_to(jnp.asarray(seconds, float), losses.shape),
        round=jnp.asarray(round),
    )


def test_by_size_draws_in_proportion_without_replacement():
    sizes = [1, 0, 5, 2, 8, 4]
    found = chances(lambda request: fa.BySize().draw(None, request), 2, sizes, busy=[5, -1])
    np.testing.assert_allclose(found, exact_chances([1, 0, 5, 2, 8, 0], 2), atol=0.012)


@pytest.mark.parametrize("clients", [6, 400])  # Among many, most guesses miss.
def test_one_uniform_draw_is_even_among_the_eligible(clients):
    sizes = np.zeros(clients, int)
    sizes[[0, 2, 3, clients - 1]] = 1, 9, 9, 2
    expected = (sizes > 0) / 3 * (np.arange(clients) != 2)
    np.testing.assert_allclose(chances(one_eligible, 1, sizes, busy=[2, -1]), expected, atol=0.012)


def test_power_of_choice_takes_the_highest_last_losses_of_candidates_by_size():
    selection, sizes = fa.PowerOfChoice(3), [1, 3, 5, 2, 8]
    state = first_state(selection, sizes)
    state = selection.update(state, feedback(1, [0, 1, 2, -1], [5.0, 1.0, 2.5, np.nan]))
    state = selection.update(state, feedback(2, [2, 4, 1], [3.0, np.nan, np.nan]))
    losses = [5, 1, 3, np.inf, 3]  # Client 4 has never replied, and gets the others' mean.
    assert state.tolist() == losses

    def best_two(drawn):
        return sorted(drawn, key=lambda client: -losses[client])[:2]

    found = chances(lambda request: selection.draw(state, request), 2, sizes)
    np.testing.assert_allclose(found, exact_chances(sizes, 3, best_two), atol=0.012)


def oort_chances(sizes, seconds, losses, last_rounds, round, count):
    """The selector as FedScale has it, a client at a time. A client without a loss is new."""
    everyone = range(len(sizes))
    rewards = [sizes[i] * losses.get(i, 1) for i in everyone]
    preferred = sorted(seconds)[int(len(sizes) * 0.3)]
    penalty = [min(1, preferred / seconds[i]) ** 2 for i in everyone]
    lowest, clip = 0.999 * min(rewards), sorted(rewards)[int(len(rewards) * 0.9)]
    scores = {
        i: penalty[i]
        * (
            (min(rewards[i], clip) - lowest) / (max(rewards) - lowest)
            + math.sqrt(0.1 * math.log(round) / last_rounds[i])
        )
        for i in losses
    }
    exploited = count - int(count * max(0.9 * 0.98**round, 0.3))
    ranked = sorted(scores, key=scores.get, reverse=True)
    cut_off = 0.05 * scores[ranked[exploited]]
    pool = [i for n, i in enumerate(ranked) if scores[i] >= cut_off or n <= 10 * exploited]
    promise = {i: rewards[i] * penalty[i] for i in everyone if i not in losses}
    new = sorted(promise, key=promise.get, reverse=True)[: 5 * (count - exploited)]
    known_weights = [scores[i] if i in pool else 0 for i in everyone]
    new_weights = [promise[i] if i in new else 0 for i in everyone]
    return exact_chances(known_weights, exploited) + exact_chances(new_weights, count - exploited)


@pytest.mark.parametrize(("round", "count"), [(9, 3), (70, 4)])
def test_oort_draws_with_the_chances_of_its_authors_selector(round, count):
    random = np.random.RandomState(round)
    sizes, seconds = random.randint(5, 50, 30), random.lognormal(0, 2, 30)
    losses = dict(enumerate(random.uniform(0.2, 3, 16)))
    last_rounds = random.randint(1, round, 16)
    oort = fa.Oort(pacer_rounds=1000)
    state, update = first_state(oort, sizes, seconds), oort.update
    for client, loss in losses.items():
        state = update(state, feedback(last_rounds[client], [client], [loss], seconds[client]))
    found = chances(lambda request: oort.draw(state, request), count, sizes, round=round - 1)
    expected = oort_chances(sizes, seconds, losses, last_rounds, round, count)
    np.testing.assert_allclose(found, expected, atol=0.012)
    assert not found[expected == 0].any() and (expected == 0).any()


def test_oorts_pacer_rises_while_utility_is_flat_and_falls_when_it_leaps():
    oort = fa.Oort(pacer_rounds=4)
    state, percentiles = first_state(oort, [10, 10]), []
    for round, loss in enumerate([1] * 15 + [10] * 4 + [5] * 4, start=1):
        state = oort.update(state, feedback(round, [0], [loss]))
        percentiles.append(int(state.percentile))
    # The first span lacks the rounds in which no client was known, so the second is not flat.
    assert percentiles[2::4] == [30, 30, 35, 40, 35, 35]


def test_oort_gives_a_lost_job_the_mean_utility_and_its_true_time():
    oort = fa.Oort()
    told = feedback(1, [0, 1, 2], [1.0, 3.0, np.nan], seconds=[1, 2, 50])
    state = oort.update(first_state(oort, [10, 20, 5, 7]), told)
    assert state.utilities.tolist() == [10, 60, 35, 7]
    assert state.seconds.tolist() == [1, 2, 50, 1]


@jax.jit
def _three_rounds_of_each(sizes, busy, key):
    drawn = []
    for selection in (fa.BySize(), fa.PowerOfChoice(), fa.Oort()):

        def round(state, number, selection=selection):
            request = request_for(4, sizes, jax.random.fold_in(key, number), number, busy)
            ids = selection.draw(state, request)
            losses = jnp.where(ids % 3 == 0, jnp.nan, ids % 2)
            return selection.update(state, feedback(number + 1, ids, losses)), ids

        drawn.append(jax.lax.scan(round, first_state(selection, sizes), jnp.arange(3))[1])
    return jnp.concatenate(drawn)


@given(
    st.lists(st.integers(0, 3), min_size=7, max_size=7),
    st.lists(st.integers(-1, 6), min_size=3, max_size=3),
    st.integers(0, 1000),
)
def test_each_selection_gives_as_many_distinct_eligible_clients_as_it_can(sizes, busy, seed):
    eligible = {client for client, size in enumerate(sizes) if size} - set(busy)
    drawn = _three_rounds_of_each(np.array(sizes), np.array(busy), jax.random.key(seed))
    for ids in drawn.tolist():
        chosen = [client for client in ids if client != -1]
        assert len(set(chosen)) == len(chosen) == min(4, len(eligible))
        assert set(chosen) <= eligible
