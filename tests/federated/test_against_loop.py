"""A round against plain loops, which share nothing with it but the batches that it drew."""

from collections import Counter
from functools import partial

import chex
import flax.linen as nn
import jax
import jax.flatten_util
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.experimental import io_callback

import fedjax_act as fa
from fedjax_act.nn.models import network

KEY = jax.random.key(0)
RATES, MOMENTUM, DECAY, EPOCHS, BATCH = (0.1, 0.03), 0.9, 0.01, 2, 4
RANDOM = np.random.default_rng(0)


def optimizer(round):
    rate = jnp.array(RATES)[round]
    return optax.chain(optax.add_decayed_weights(DECAY), optax.sgd(rate, MOMENTUM))


def clients_of(sizes):
    return fa.Clients.from_indices(np.split(np.arange(sum(sizes)), np.cumsum(sizes)[:-1]))


def run(loss, params, data, clients, cohorts, factory=fa.fedavg, **options):
    algorithm = factory(loss, optimizer, epochs=EPOCHS, batch_size=BATCH, **options)
    state, losses = algorithm.init(KEY, {"params": params}, clients=len(clients.sizes)), []
    step = jax.jit(algorithm.step)
    for ids in cohorts:
        state, info = step(state, data, clients.cohort(ids))
        losses.append(info.train_loss)
    return state.variables["params"], np.array(losses)


def record_batches(data, clients, cohorts, augment=lambda key, batch: batch):
    batches = []

    def recording(key, batch):
        batch = augment(key, batch)
        io_callback(lambda b: batches.append(jax.tree.map(np.array, b)), None, batch, ordered=True)
        return batch

    options = {"augment": recording, "client_chunk": 1}
    with jax.default_device("cpu"):  # An accelerator also draws batches that it then discards.
        run(lambda *_: jnp.zeros(()), 0.0, data, clients, cohorts, **options)
    jax.effects_barrier()
    return batches


def plain_loop(
    value_and_gradient, weights, batches, sizes, cohorts, aggregation, keep_momentum, mu=0
):
    batches, velocities, losses = iter(batches), {}, []
    for rate, cohort in zip(RATES, cohorts, strict=True):
        update, seen = np.zeros_like(weights), []
        for client in (client for client in cohort if sizes[client]):
            local, velocity = weights, velocities.get(client, 0) if keep_momentum else 0
            for start in [*range(0, sizes[client], BATCH)] * EPOCHS:
                real = min(BATCH, sizes[client] - start)
                batch = {name: values[:real] for name, values in next(batches).items()}
                loss, gradient = value_and_gradient(local, batch)
                velocity = MOMENTUM * velocity + np.asarray(gradient) + DECAY * local
                velocity += mu * (local - weights)
                local = local - rate * velocity
                seen += [loss] * real
            velocities[client] = velocity
            share = {
                "uniform": 1 / sum(sizes[member] > 0 for member in cohort),
                "samples": sizes[client] / sum(sizes[member] for member in cohort),
                "population": sizes[client] / sum(sizes),
            }
            update += share[aggregation] * (local - weights)
        weights = weights + update
        losses.append(np.mean(seen))
    assert next(batches, None) is None
    return weights, np.array(losses)


def squared_error(variables, key, batch, mask):
    return jnp.mean((batch["x"] @ variables["params"] - batch["y"]) ** 2 / 2, where=mask)


def squared_error_by_hand(weights, batch):
    residual = batch["x"] @ weights - batch["y"]
    return np.mean(residual**2 / 2), residual @ batch["x"] / len(residual)


@settings(max_examples=12)
@given(
    sizes=st.lists(st.integers(0, 11), min_size=4, max_size=4).map(lambda rest: [5, *rest]),
    aggregation=st.sampled_from(["uniform", "samples", "population"]),
    keep_momentum=st.booleans(),
    mu=st.sampled_from([None, 0, 0.7]),
    client_chunk=st.integers(1, 5),
    micro_batch_size=st.sampled_from([None, 1, 3]),
)
def test_regression_equals_numpy(sizes, aggregation, keep_momentum, mu, **speed_options):
    random = np.random.default_rng(1)
    data = {"x": random.standard_normal((49, 3)), "y": random.standard_normal(49)}
    clients, cohorts, start = clients_of(sizes), [[0, 1, 2, 4], [3, 0, 2, 1]], np.ones(3)
    batches = record_batches(data, clients, cohorts)
    expected = plain_loop(
        squared_error_by_hand, start, batches, sizes, cohorts, aggregation, keep_momentum, mu or 0
    )
    options = {"aggregation": aggregation, "keep_momentum": keep_momentum, **speed_options}
    factory = fa.fedavg if mu is None else partial(fa.fedprox, mu=mu)
    actual = run(squared_error, start, data, clients, cohorts, factory, **options)
    chex.assert_trees_all_close(actual, expected, rtol=1e-5, atol=1e-6)


def test_one_client_with_its_momentum_is_centralized_training():
    data = {"x": RANDOM.standard_normal((12, 3)), "y": RANDOM.standard_normal(12)}
    clients, weights, velocity = clients_of([12]), np.ones(3), 0
    batches = record_batches(data, clients, [[0], [0]])
    for rate, batch in zip(np.repeat(RATES, 3 * EPOCHS), batches, strict=True):
        velocity = MOMENTUM * velocity + squared_error_by_hand(weights, batch)[1] + DECAY * weights
        weights = weights - rate * velocity
    actual, _ = run(squared_error, np.ones(3), data, clients, [[0], [0]], keep_momentum=True)
    np.testing.assert_allclose(actual, weights, atol=1e-6)


@pytest.fixture(scope="module")
def convnet_case():
    sizes, cohorts = [4, 10, 2, 6], [[0, 1, 2], [1, 2, 3]]
    data = {
        "x": RANDOM.integers(256, size=(22, 6, 5, 3), dtype=np.uint8),
        "y": RANDOM.integers(4, size=22),
    }
    model = fa.ConvNet(classes=4, act=jnp.tanh, depth=3, width=8)
    params = jax.jit(model.init)(KEY, data["x"][:1])["params"]
    start, unflatten = jax.flatten_util.ravel_pytree(params)
    clients, augment = clients_of(sizes), fa.crop_and_flip(padding=1)

    @jax.jit
    @jax.value_and_grad
    def cross_entropy(weights, batch):
        log_shares = jax.nn.log_softmax(model.apply({"params": unflatten(weights)}, batch["x"]))
        return -log_shares[jnp.arange(len(log_shares)), batch["y"]].mean()

    batches = record_batches(data, clients, cohorts, augment)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(network, "Conv", nn.Conv)  # The loop does not use the tuned path either.
        weights, losses = plain_loop(
            cross_entropy, np.array(start), batches, sizes, cohorts, "samples", False
        )
    return (fa.classifier(model), params, data, clients, cohorts), (unflatten(weights), losses)


@pytest.mark.parametrize(("chunk", "micro"), [(1, 3), (2, None), (3, 2)])
def test_convnet_equals_a_loop_whatever_the_chunk(convnet_case, chunk, micro):
    arguments, expected = convnet_case
    actual = run(
        *arguments,
        augment=fa.crop_and_flip(padding=1),
        aggregation="samples",
        client_chunk=chunk,
        micro_batch_size=micro,
    )
    chex.assert_trees_all_close(actual, expected, rtol=1e-5, atol=2e-6)


def test_each_epoch_visits_a_clients_samples_once_in_a_new_order():
    batches = record_batches(np.arange(20), clients_of([10, 10]), [[0, 1], [0, 1]])
    epochs = np.reshape(batches, (2, 2, EPOCHS, 12))[..., :10]  # round, client, epoch, sample
    assert (np.sort(epochs) == np.arange(20).reshape(1, 2, 1, 10)).all()
    assert len(np.unique(epochs.reshape(-1, 10) % 10, axis=0)) == 8


def test_no_two_steps_share_a_key():
    keys = []

    def keep(key):
        io_callback(lambda k: keys.append(tuple(k.tolist())), None, jax.random.key_data(key))

    def loss(variables, key, batch, mask):
        keep(key)
        return jnp.zeros(())

    def augment(key, batch):
        keep(key)
        return batch

    run(loss, 0.0, np.arange(16), clients_of([8, 8]), [[0, 1]] * 2, augment=augment, client_chunk=1)
    jax.effects_barrier()
    assert Counter(Counter(keys).values()) == {1: 2 * 2 * EPOCHS * 2 * 2}


def test_draws_follow_the_client_not_its_place_or_padding():
    def noisy(variables, key, batch, mask):
        return jnp.mean(variables["params"] * batch, where=mask) * jax.random.normal(key)

    data, holdings = np.arange(40.0), [range(3), range(3, 12)]
    tight, padded = (fa.Clients.from_indices(holdings + extra) for extra in ([], [range(12, 40)]))
    first = run(noisy, 1.0, data, tight, [[0, 1]], client_chunk=1)
    second = run(noisy, 1.0, data, padded, [[1, 0]], client_chunk=2)
    chex.assert_trees_all_close(first, second, rtol=1e-6)
