"""Compression, attacks and robust rules against plain NumPy, alone and inside the round."""

import chex
import hypothesis
import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy import optimize

import fedjax_act as fa
from fedjax_act.federated.transforms import robust
from tests import quadratics as q
from tests.runs import on_cpu_devices

CONTEXT = fa.Context(key=jax.random.key(0), round=0)


def krum_order(rows, attackers):
    distances = np.sort(((rows[:, None] - rows[None]) ** 2).sum(2), axis=1)[:, 1:]
    return np.argsort(distances[:, : max(len(rows) - attackers - 2, 1)].sum(1), kind="stable")


def trimmed(rows, cut):
    cut = min(cut, (len(rows) - 1) // 2)
    return np.sort(rows, axis=0)[cut : len(rows) - cut].mean(0)


def nearest_point(rows):
    total = lambda point: np.linalg.norm(rows - point, axis=1).sum()  # noqa: E731
    return optimize.minimize(total, rows.mean(0), method="BFGS", tol=1e-9).x


def clipped_around(rows, centre, radius):
    lengths = np.linalg.norm(rows - centre, axis=1, keepdims=True)
    return centre + ((rows - centre) * np.minimum(1, radius / np.maximum(lengths, 1e-30))).mean(0)


RULES = {
    "median": (fa.median(), lambda rows: np.median(rows, axis=0)),
    "trimmed": (fa.trimmed_mean(2), lambda rows: trimmed(rows, 2)),
    "krum": (fa.krum(2), lambda rows: rows[krum_order(rows, 2)[0]]),
    "multi-krum": (fa.multi_krum(2), lambda rows: rows[krum_order(rows, 2)[:-2]].mean(0)),
    "geometric": (fa.geometric_median(300), nearest_point),
    "centred": (fa.centered_clip(0.7), lambda rows: clipped_around(rows, np.median(rows, 0), 0.7)),
}


def aggregate(aggregator, rows, votes, key=CONTEXT.key):
    stack = fa.Stack(rows=rows * votes[:, None], votes=votes, clients=jnp.arange(len(votes)))
    return aggregator.update(stack, aggregator.init(0 * rows[0]), fa.Context(key=key, round=0))[0]


jitted = jax.jit(aggregate, static_argnums=0)


@pytest.mark.quick
@pytest.mark.parametrize("name", RULES)
@hypothesis.settings(max_examples=10)
@hypothesis.given(seed=st.integers(0, 999), silent=st.sets(st.integers(0, 8), max_size=3))
def test_a_rule_is_numpys_on_the_rows_that_vote(name, seed, silent):
    rows = np.random.default_rng(seed).normal(2, size=(9, 5)).astype(np.float32)
    votes, (aggregator, expected) = ~np.isin(range(9), [*silent]), RULES[name]
    np.testing.assert_allclose(
        jitted(aggregator, rows, votes),
        expected(np.float64(rows[votes])),
        atol=2e-3 if name == "geometric" else 1e-5,
    )


@pytest.mark.quick
def test_the_network_sorts_any_number_of_rows():
    for count in range(1, 66):
        rows = np.random.default_rng(count).random((count, 300))
        expected = np.sort(rows, axis=0)
        for low, high in robust._comparisons(count):
            rows[[low, high]] = np.sort(rows[[low, high]], axis=0)
        np.testing.assert_array_equal(rows, expected)


def test_the_medians_program_does_not_grow_with_a_large_cohort():
    def length(count):
        lowered = jitted.lower(fa.median(), np.zeros((count, 5), np.float32), np.ones(count, bool))
        return lowered.as_text().count("\n")

    assert length(32) == length(64) == length(65) < length(20)


@pytest.mark.parametrize(
    ("name", "shape"),
    [("trimmed", (25, 9)), ("median", (70, 4000)), ("krum", (7, 40_000)), ("trimmed", (7, 40_000))],
)
def test_many_rows_and_many_blocks(name, shape):
    rows = np.random.default_rng(0).normal(size=shape).astype(np.float32)
    result = jitted(RULES[name][0], rows, np.arange(len(rows)) > 0)
    np.testing.assert_allclose(result, RULES[name][1](rows[1:]), atol=1e-5)


@pytest.mark.quick
def test_buckets_are_random_groups_of_those_who_vote():
    every_group = fa.Aggregator(
        lambda row: None, lambda stack, *_: ((stack.rows, stack.votes), None)
    )
    votes, seen = np.arange(8) % 3 > 0, set()
    for seed in range(6):
        rows, counted = jitted(
            fa.bucketed(every_group, 2), np.eye(8, dtype="f4"), votes, jax.random.key(seed)
        )
        assert counted.tolist() == [True, True, True, False]
        np.testing.assert_array_equal(np.asarray(rows).T @ [2, 2, 1, 0], votes)
        seen.add(np.asarray(rows).tobytes())
    assert len(seen) > 3


@pytest.mark.quick
def test_compression_is_numpys_and_counts_its_bytes():
    values = np.random.default_rng(0).normal(size=(10, 5)).astype(np.float32)
    update = {"params": {"w": values}, "batch_stats": np.float32([1, 2, 3])}

    def sent(transform, key=CONTEXT.key):
        result = transform.update(update, transform.init(update), fa.Context(key=key, round=0))[0]
        assert result["batch_stats"] is update["batch_stats"]
        return result["params"]["w"]

    largest = np.abs(values) >= np.sort(np.abs(values), axis=None)[-7]
    np.testing.assert_array_equal(sent(fa.top_k(0.14)), values * largest)
    np.testing.assert_allclose(sent(fa.sign()), np.sign(values) * np.abs(values).mean(), rtol=1e-6)
    both = fa.top_k(0.14, then=fa.sign())
    np.testing.assert_allclose(
        sent(both), np.sign(values) * largest * np.abs(values[largest]).mean(), rtol=1e-6
    )
    draws = np.asarray(
        jax.jit(jax.vmap(lambda key: sent(fa.quantize(2), key)))(
            jax.random.split(CONTEXT.key, 4000)
        )
    )
    np.testing.assert_allclose(
        np.unique(draws), np.linspace(values.min(), values.max(), 4), atol=1e-6
    )
    assert np.abs(draws - values).max() < np.ptp(values) / 3
    np.testing.assert_allclose(draws.mean(0), values, atol=0.05)
    sizes = [each.size(update) - 12 for each in (fa.top_k(0.14), fa.sign(), fa.quantize(2), both)]
    assert sizes == [7 * 8, 7 + 4, 13 + 8, 7 * 4 + 1 + 4]


# One step at rate 1 on this loss makes a client's update its centre, less the server's weights.
CENTRES = np.random.default_rng(1).normal(size=(10, 6)).astype(np.float32)
CLIENTS = fa.Clients.from_indices([[n] if n != 4 else [] for n in range(10)])
ATTACKERS, COHORTS = [2, 4, 7], np.array([range(9), range(1, 10), range(9)])


def pull(variables, key, batch, mask):
    return ((variables["params"][None] - batch["x"] * batch["y"][:, None]) ** 2).sum(1).mean(
        where=mask
    ) / 2


def rounds(rule=None, cohorts=COHORTS, **options):
    algorithm = fa.federate(
        rule or fa.Rule(), pull, optax.sgd(1.0), batch_size=1, rate=1.0, **options
    )
    data = {"x": CENTRES, "y": np.ones(10, int)}

    def run():
        state = algorithm.init(jax.random.key(0), {"params": jnp.zeros(6)}, clients=10)
        return jax.lax.scan(
            lambda s, ids: algorithm.step(s, data, CLIENTS.cohort(ids)), state, cohorts
        )

    return jax.jit(run)()


ATTACKS = {
    "sign": (fa.sign_flip(3.0), lambda own, honest, weights: -3 * own),
    "label": (fa.label_flip(4), lambda own, honest, weights: 2 * (own + weights) - weights),
    "alie": (fa.alie(), lambda own, honest, weights: honest.mean(0) + 1.5 * honest.std(0, ddof=1)),
}


@pytest.mark.parametrize(
    ("attack", "rule"),
    [("sign", None), ("alie", None), ("label", "median"), ("alie", "krum"), ("sign", "centred")],
)
@pytest.mark.parametrize("chunk", [1, 4])
def test_a_round_is_a_numpy_loop_of_attack_compression_clip_and_rule(attack, rule, chunk):
    weights, errors, centre = np.zeros(6), np.zeros((10, 6)), None
    for cohort in COHORTS:
        ids = cohort[cohort != 4]
        updates, bad = CENTRES[ids] - weights, np.isin(ids, ATTACKERS)
        updates[bad] = ATTACKS[attack][1](updates[bad], updates[~bad], weights)
        owed = updates + errors[ids]
        kept = owed * (np.abs(owed) >= np.sort(np.abs(owed), axis=1)[:, -3, None])
        errors[ids] = owed - kept
        kept *= np.minimum(1, 2 / np.linalg.norm(kept, axis=1, keepdims=True))
        if rule == "centred" and centre is not None:
            centre = clipped_around(kept, centre, 0.7)
        else:
            centre = RULES[rule][1](kept) if rule else kept.mean(0)
        weights = weights + centre * 0.5 / max(0.5, np.linalg.norm(centre))
    state, info = rounds(
        attack=ATTACKS[attack][0],
        attackers=ATTACKERS,
        transform=fa.chain(fa.error_feedback(fa.top_k(0.5)), fa.clip(2.0)),
        aggregator=rule and RULES[rule][0],
        server_transform=fa.clip(0.5),
        client_chunk=chunk,
    )
    np.testing.assert_allclose(state.variables["params"], weights, atol=1e-5)
    np.testing.assert_allclose(
        state.client_transform_state[0]["error"]["params"], errors, atol=1e-5
    )
    assert (info.senders.tolist(), info.upload_bytes, info.download_bytes) == ([8] * 3, 24, 24)


def test_mimic_copies_the_client_that_stands_out_and_keeps_to_it(monkeypatch):
    monkeypatch.setitem(
        globals(), "CENTRES", CENTRES * np.float32([[0.01]] * 5 + [[9]] + [[0.01]] * 4)
    )
    state, _ = rounds(attack=fa.mimic(), attackers=ATTACKERS)
    assert state.server_stage_state["attack"] == 5
    np.testing.assert_allclose(
        state.variables["params"], CENTRES[[0, 1, 5, 3, 5, 6, 5, 8]].mean(0), atol=1e-5
    )


@pytest.mark.parametrize("name", [*RULES, "buckets"])
def test_no_attackers_nan_or_infinity_ends_a_run(name):
    poison = jnp.array([0, 0, jnp.nan, 0, 0, jnp.inf, 0, 3e38, 0, 0])
    attack = fa.Attack(
        update=lambda update, context: {"params": jnp.full(6, poison[context.client])}
    )
    aggregator = RULES[name][0] if name in RULES else fa.bucketed(fa.centered_clip(), 2)
    cohorts = np.array([range(9), [2, 5] + [4] * 7, range(9)])  # In the second, nobody votes.
    state, info = rounds(cohorts=cohorts, attack=attack, attackers=[2, 5, 7], aggregator=aggregator)
    assert (state.round, np.flatnonzero(info.client_diverged[0]).tolist()) == (3, [2, 5])
    assert np.abs(state.variables["params"]).max() < 3


@pytest.mark.parametrize("name", ["scaffold", "fednova", "fedbn", "feddyn", "qfedavg", "fedadam"])
def test_an_algorithm_is_itself_under_stages_that_change_nothing(name):
    expected = q.scanned(q.make(name, aggregation="uniform"))
    stages = {
        "transform": fa.error_feedback(fa.top_k(1.0)),
        "aggregator": fa.bucketed(fa.trimmed_mean(0), 1),
    }
    state = q.scanned(
        q.make(name, aggregation="uniform", attack=fa.mimic(), attackers=[], **stages)
    )
    chex.assert_trees_all_close(state.variables, expected.variables, atol=1e-5)


def check_any_mapping_agrees():
    mesh = jax.sharding.Mesh(jax.devices(), "clients")
    transform = fa.error_feedback(fa.quantize(2))
    for options in (
        {"attack": fa.alie(), "aggregator": fa.bucketed(fa.median(), 2)},
        {"attack": fa.noise_attack(), "privacy": fa.Privacy(clip=1, noise=1, cohort=9, clients=10)},
    ):
        results = [
            rounds(fa.Scaffold(), attackers=ATTACKERS, transform=transform, **options, **mapping)[0]
            for mapping in (
                {"client_chunk": 1},
                {"client_chunk": 9},
                {"client_chunk": 2, "mesh": mesh},
            )
        ]
        kept = [(r.variables, r.client_memory, r.client_transform_state) for r in results]
        chex.assert_trees_all_close(*jax.device_get(kept), atol=1e-4)


def test_loop_vmap_and_devices_agree():
    on_cpu_devices(
        f"from tests.federated.test_stages import *; {check_any_mapping_agrees.__name__}()"
    )
