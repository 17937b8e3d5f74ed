"""What a rule can ask of a client: further training, a second model, and its own prediction."""

from dataclasses import replace

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fedjax_act as fa
from tests import quadratics as q
from tests.federated.test_personal import METHODS

RATE, EVERYONE = 0.05, np.arange(5)
PER_EPOCH = -(-q.SIZES // q.BATCH)


def federated(rule, loss=q.loss, **options):
    return fa.federate(rule, loss, optax.sgd(RATE), batch_size=q.BATCH, **options)


def adapted_by(adapt, **options):
    """Each client's weights, [clients, 2], after `adapt(visit)` from 0."""
    rule = type("Adapts", (fa.Rule,), {"adapt": staticmethod(adapt)})()
    algorithm = federated(rule, **options)
    stacked = jax.jit(algorithm.adapted)(q.start(algorithm), q.DATA, q.CLIENTS.cohort(EVERYONE))
    return jax.vmap(q.weights)(stacked)


def descended(steps, rate=RATE):
    return q.CENTRES * (1 - (1 - rate * q.CURVATURES) ** steps[:, None])


@settings(max_examples=6)
@given(
    st.integers(0, 4), st.booleans(), st.sampled_from([None, "dense", ["!dense"]]), st.booleans()
)
def test_fit_trains_as_long_as_asked_and_only_those_layers(
    count, by_steps, trainable, side_by_side
):
    length = {"steps" if by_steps else "epochs": count}
    found = adapted_by(
        lambda visit: visit.fit(visit.own, trainable=trainable, **length),
        client_chunk=5 if side_by_side else 1,
        epochs=3,
    )
    moves = [trainable != ["!dense"], trainable != "dense"]
    steps = count * (np.sign(q.SIZES) if by_steps else PER_EPOCH)
    np.testing.assert_allclose(found, descended(steps) * moves, rtol=1e-5)


@pytest.mark.quick
def test_fit_takes_an_objective_and_an_optimiser_and_can_follow_another_fit():
    def twice(visit):
        first = visit.fit(visit.own, lambda visit, params, output: 2 * output.loss)
        return visit.fit(first, optimizer=optax.sgd(2 * RATE), epochs=1)

    expected = descended(3 * PER_EPOCH, 2 * RATE)
    np.testing.assert_allclose(adapted_by(twice, epochs=2), expected, rtol=1e-5)


@pytest.mark.parametrize("length", [{"epochs": 2}, {"local_steps": 5}])
@pytest.mark.parametrize("piece", [None, 1])
def test_each_step_gets_the_steps_number_and_the_whole_batchs_output(length, piece):
    class Counts(fa.Rule):
        def client_memory(self, variables):
            return jnp.zeros(3)

        def before_training(self, visit):
            return jnp.zeros(3)

        def each_step(self, visit, params, output):
            return visit.prepared + jnp.array([1, visit.step, len(output.features)])

        def reply(self, visit, trained):
            return fa.Reply(update=trained, client_memory=visit.prepared)

    algorithm = federated(Counts(), q.noisy_loss, micro_batch_size=piece, **length)
    state = q.scanned(algorithm, cohorts=EVERYONE[None])
    steps = 2 * PER_EPOCH if "epochs" in length else 5 * np.sign(q.SIZES)
    expected = np.stack([steps, steps * (steps - 1) / 2, steps * q.BATCH], 1)
    np.testing.assert_array_equal(state.client_memory, expected)


class KeepsItsModel(fa.Rule):
    def client_memory(self, variables):
        return variables

    def personalize(self, variables, client_memory):
        return client_memory


@pytest.mark.quick
def test_a_ditto_that_trains_the_shared_model_from_the_personal_one_is_not_silent():
    class Careless(KeepsItsModel):
        def reply(self, visit, trained):
            own = visit.fit(visit.own, fa.FedProx(1.0))
            return fa.Reply(update=optax.tree.sub(trained, visit.server), client_memory=own)

    with pytest.warns(match="start_from"):
        jax.eval_shape(lambda: q.scanned(federated(KeepsItsModel())))
    with pytest.warns(match="start_from"), pytest.raises(fa.InputError, match="start_from"):
        q.scanned(federated(Careless()))


@pytest.mark.quick
@pytest.mark.parametrize(
    ("adapt", "message"),
    [
        (lambda visit: visit.fit(visit.own["params"]), "starts from all variables"),
        (lambda visit: visit.fit(visit.own, epochs=1, steps=1), "epochs or steps"),
        (lambda visit: visit.fit(visit.own, epochs=0.5), "epochs must be a whole number"),
        (lambda visit: visit.fit(visit.own, fa.FedProx), "a function or a rule"),
        (lambda visit: visit.fit(visit.own, trainable="haed"), "The layers are dense, norm"),
        (lambda visit: visit.fit(visit.own, trainable="!*"), "no layer is left to train"),
        (lambda visit: visit.fit(visit.own, lambda v, *_: v.fit(v.own)), "outside a step"),
        (lambda visit: visit.fit(visit.own, fa.MOON()), "MOON needs the model's features"),
        (lambda visit: visit.next_batch(), "only in a step"),
        (lambda visit: visit.own["params"], "adapt's result must be shaped like"),
    ],
)
def test_a_mistake_is_named(adapt, message):
    with pytest.raises(fa.InputError, match=message):
        adapted_by(adapt)


STAGES = {
    "privacy": fa.Privacy(clip=1.0, noise=0.1, cohort=3, clients=5),
    "aggregator": fa.median(),
    "transform": fa.error_feedback(fa.top_k(0.5)),
}


@pytest.mark.parametrize("name", METHODS)
def test_a_method_works_under_each_stage_or_gives_the_reason(name):
    def trained(**options):
        return q.scanned(q.make(name, loss=q.noisy_loss, aggregation="uniform", **options))

    if name == "fedproto":
        for stage, value in STAGES.items():
            with pytest.raises(fa.InputError, match=f"FedProto takes no {stage}. .* prototype"):
                trained(**{stage: value})
        with pytest.raises(fa.InputError, match="takes no attack"):
            trained(attack=fa.sign_flip(), attackers=[0])
        assert trained(attack=fa.label_flip(2), attackers=[0]).round == 4
        return
    private = trained(privacy=STAGES["privacy"], transform=STAGES["transform"], keep_momentum=True)
    robust = trained(aggregator=STAGES["aggregator"], keep_momentum=True)
    assert private.round == robust.round == 4
    unsent = {"local": [0, 1], "fedrep": [1], "fedbabu": [1], "lgfedavg": [0]}.get(name, [])
    for state in (private, robust):
        assert np.flatnonzero(q.weights(state.variables) == 0).tolist() == unsent


@pytest.mark.parametrize("rule", [fa.Local(), fa.Ditto()])
def test_a_personal_model_keeps_its_constants_and_its_own_statistics(rule):
    class Masked(nn.Module):
        @nn.compact
        def __call__(self, x, train=False):
            used = self.variable("tables", "used", lambda: jnp.array([[True, False]]))
            bias = self.variable("tables", "bias", lambda: jnp.array([[0, 0, -jnp.inf]]))
            x = nn.BatchNorm(momentum=0.0, use_running_average=not train)(x)
            return nn.Dense(3)(jnp.where(used.value, x, 0)) + bias.value

    data = {"x": q.DATA["centre"], "y": q.DATA["y"]}
    variables = fa.initialize(Masked(), jax.random.key(0), data["x"])
    algorithm = federated(rule, fa.classifier(Masked()))
    state = algorithm.init(jax.random.key(0), variables, clients=5)
    state, _ = jax.jit(algorithm.step)(state, data, q.CLIENTS.cohort([1, 3]))
    assert not state.diverged
    for client in (1, 3):
        own = algorithm.personal(state, client)
        chex.assert_trees_all_equal(own["tables"], variables["tables"])
        chex.assert_trees_all_equal_dtypes(own, variables)
        np.testing.assert_allclose(own["batch_stats"]["BatchNorm_0"]["mean"], q.CENTRES[client])


@pytest.mark.parametrize("name", ["fedrep", "apfl", "perfedavg"])
def test_an_accelerators_loops_of_fixed_length_give_the_same_models(name, monkeypatch):
    clients = fa.Clients.from_indices(np.split(np.arange(24), [5, 11, 15, 20]))  # about equal

    def models():
        algorithm = q.make(name, loss=q.noisy_loss, client_chunk=3)
        state = q.scanned(algorithm, clients=clients)
        state = replace(state, key=jax.random.wrap_key_data(state.key))
        return jax.jit(algorithm.adapted)(state, q.DATA, clients.cohort(EVERYONE))

    expected = models()
    monkeypatch.setattr(jax.lax, "platform_dependent", lambda *given, default, cpu: default(*given))
    chex.assert_trees_all_close(models(), expected, rtol=2e-5, atol=2e-6)
