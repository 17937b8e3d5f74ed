"""The models of text against plain loops: padding changes nothing, and no token sees ahead."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import expit, log_softmax

import fedjax_act as fa
from fedjax_act.nn.recurrence import lstm_states
from tests.arrays import assert_close, normal

KINDS = 7
TEXTS = [np.random.default_rng(size).integers(KINDS, size=size + 1) for size in (6, 1, 4, 2, 5)]
SMALL = {"classes": KINDS, "vocabulary": KINDS, "width": 8, "each_token": True}
MODELS = {
    "lstm": fa.LSTM(**SMALL),
    "transformer": fa.Transformer(**SMALL, heads=2, depth=1),
    "pn": fa.Transformer(**SMALL, heads=2, depth=1, norm=fa.normalization("pn"), act=jnp.tanh),
}


def padded(length):
    def rows(part):
        return np.array(
            [np.pad(own[part], (0, length + 1 - len(own)), constant_values=-1) for own in TEXTS]
        )

    return {"x": rows(slice(-1)), "y": rows(slice(1, None))}


def weights(model):
    shapes = jax.eval_shape(model.init, jax.random.key(0), padded(6)["x"])
    leaves, tree = jax.tree.flatten({name: shapes[name] for name in shapes.keys() - {"residuals"}})
    return tree.unflatten(0.5 * normal(n, *leaf.shape) for n, leaf in enumerate(leaves))


def numpy_lstm(params, tokens):
    x = params["embedding"]["embedding"][tokens].astype(float)
    for layer in ("lstm1", "lstm2"):
        hidden, cell, outputs = np.zeros(8), np.zeros(8), []
        for row in x:
            gates = row @ params[f"{layer}_input"]["kernel"] + params[f"{layer}_input"]["bias"]
            i, f, g, o = np.split(gates + hidden @ params[f"{layer}_state"]["kernel"], 4)
            cell = expit(f) * cell + expit(i) * np.tanh(g)
            hidden = expit(o) * np.tanh(cell)
            outputs.append(hidden)
        x = np.array(outputs)
    return x @ params["head"]["kernel"] + params["head"]["bias"]


def test_the_lstms_scores_are_those_of_a_numpy_loop_over_the_real_tokens():
    variables = weights(MODELS["lstm"])
    logits = np.vstack([numpy_lstm(variables["params"], own[:-1]) for own in TEXTS])
    labels = np.concatenate([own[1:] for own in TEXTS])
    loss = -log_softmax(logits, 1)[np.arange(len(labels)), labels].mean()
    scores = fa.evaluate(MODELS["lstm"], variables, padded(8), batch_size=2, task=fa.NextToken())
    accuracy = np.mean(logits.argmax(1) == labels)
    expected = {"loss": loss, "perplexity": np.exp(loss), "accuracy": accuracy}
    assert jax.tree.map(float, scores) == pytest.approx(expected, rel=1e-5)


def test_the_recurrence_has_the_gradient_that_autodiff_finds():
    def plain(from_inputs, kernel):
        hidden = cell = jnp.zeros((3, 4))
        outputs = []
        for row in from_inputs:
            i, f, g, o = jnp.split(row + hidden @ kernel, 4, axis=1)
            cell = jax.nn.sigmoid(f) * cell + jax.nn.sigmoid(i) * jnp.tanh(g)
            hidden = jax.nn.sigmoid(o) * jnp.tanh(cell)
            outputs.append(hidden)
        return jnp.stack(outputs)

    def gradient(function):
        descent = jax.grad(lambda *arrays: jnp.sum(function(*arrays) * normal(2, 5, 3, 4)), (0, 1))
        return jax.jit(descent)(normal(0, 5, 3, 16), normal(1, 4, 16))

    assert_close(gradient(lstm_states), gradient(plain), 1e-5)


@pytest.mark.parametrize("name", MODELS)
def test_neither_padding_nor_the_batch_size_changes_a_loss(name):
    model, task = MODELS[name], fa.NextToken()
    variables, loss = weights(model), fa.task_loss(task, model)

    @jax.jit
    def trained(batch, mask):
        def value(variables):
            output = loss(variables, jax.random.key(0), batch, mask)
            return output.loss, output.residuals

        return jax.value_and_grad(value, has_aux=True)(variables)

    tight = trained(padded(6), np.ones(5, bool))
    filled = jax.tree.map(lambda rows: np.vstack([rows, rows[:2]]), padded(11))
    chex.assert_trees_all_close(trained(filled, np.arange(7) < 5), tight, rtol=1e-3, atol=2e-5)
    tested = fa.evaluate(model, variables, padded(9), batch_size=2, task=task)["loss"]
    assert float(tested) == pytest.approx(float(tight[0][0]), rel=1e-5)


@pytest.mark.parametrize("name", MODELS)
def test_a_token_changes_its_own_outputs_and_no_earlier_ones(name):
    model = MODELS[name]
    tokens = np.eye(6, dtype=int)
    logits = np.asarray(jax.jit(model.apply)(weights(model), np.vstack([0 * tokens[0], tokens])))
    differs = np.abs(logits[1:] - logits[0]).max(-1) > 1e-6
    assert not np.tril(differs, -1).any()
    assert differs.diagonal().all()
