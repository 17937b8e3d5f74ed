"""LoRA on users' own models, and its rules against each client's merged weights."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import fedjax_act as fa
from fedjax_act.data.clients import cohort_of
from fedjax_act.nn.adapter import apply, initialize
from tests.arrays import assert_close, normal

SIZES = [3, 5, 8]
DATA = {"x": normal(0, 16, 4), "y": np.arange(16) % 3}
HOLDINGS = np.split(np.arange(16), np.cumsum(SIZES)[:-1])
RATE, STEPS, SCALE = 0.5, 3, 1.5


class Plain(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.Dense(3, name="head")(jnp.tanh(nn.Dense(5, name="hidden")(x)))


class Attending(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.MultiHeadDotProductAttention(2, qkv_features=6)(x.reshape(-1, 2, 2))
        return nn.Dense(3, name="head")(x.mean(1))


class InNNX(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.hidden, self.head = nnx.Linear(4, 5, rngs=rngs), nnx.Linear(5, 3, rngs=rngs)

    def __call__(self, x):
        return self.head(jnp.tanh(self.hidden(x)))


@pytest.mark.parametrize(
    ("make", "adapted"), [(Plain, 1), (Attending, 2), (InNNX, 1)], ids=["linen", "attention", "nnx"]
)
def test_adapters_start_without_effect_and_then_act_as_their_merged_weights(make, adapted):
    model = make()
    whole = initialize(model, jax.random.key(0), DATA["x"])
    frozen, variables = fa.add_adapters(jax.random.key(1), whole, 2)
    lora = fa.LoRA(model, frozen, SCALE)
    assert len(jax.tree.leaves(variables)) == 2 * adapted + 2
    first = apply(model, whole, DATA["x"])
    assert_close(apply(lora, variables, DATA["x"]), first, 1e-6)
    moved = jax.tree.map(lambda leaf: leaf + normal(1, *leaf.shape), variables)
    moved["params"]["head"] = variables["params"]["head"]
    outputs = apply(lora, moved, DATA["x"])
    assert np.abs(outputs - first).max() > 0.01
    assert_close(outputs, apply(model, lora.merge(moved), DATA["x"]), 1e-5)


def numpy_client(kernel, bias, own, rows, trains_a):
    """Full-batch descent on the cross-entropy, with the gradients written out."""
    a, b, head, head_bias = own
    x, labels = DATA["x"][rows].astype(float), np.eye(3)[DATA["y"][rows]]
    for _ in range(STEPS):
        hidden = np.tanh(x @ (kernel + SCALE * a @ b) + bias)
        odds = np.exp(hidden @ head + head_bias)
        of_logits = (odds / odds.sum(1, keepdims=True) - labels) / len(x)
        of_product = SCALE * x.T @ (of_logits @ head.T * (1 - hidden**2))
        a, b = a - trains_a * RATE * of_product @ b.T, b - RATE * a.T @ of_product
        head, head_bias = head - RATE * hidden.T @ of_logits, head_bias - RATE * of_logits.sum(0)
    return a, b, head, head_bias


@pytest.mark.parametrize("name", ["fedavg", "ffa", "fedex", "fedsa"])
def test_a_rule_agrees_with_a_numpy_loop(name):
    whole = Plain().init(jax.random.key(0), DATA["x"])
    frozen, variables = fa.add_adapters(jax.random.key(1), whole, 2, residual=name == "fedex")
    lora = fa.LoRA(Plain(), frozen, SCALE)
    rule = {"fedavg": fa.Rule, "ffa": fa.FFALoRA, "fedex": fa.FedExLoRA, "fedsa": fa.FedSALoRA}
    options = {"epochs": STEPS, "batch_size": 8, "aggregation": "samples", "client_chunk": 2}
    algorithm = fa.federate(rule[name](), fa.classifier(lora), optax.sgd(RATE), **options)
    state = algorithm.init(jax.random.key(2), variables, clients=3)
    cohort = cohort_of(fa.Clients.from_indices(HOLDINGS), jnp.arange(3))

    def arrays(variables):
        hidden, head = variables["params"]["hidden"], variables["params"]["head"]
        own = hidden["lora_a"], hidden["lora_b"], head["kernel"], head["bias"]
        return tuple(np.asarray(each, float) for each in own)

    kernel, bias = (np.asarray(frozen["hidden"][key], float) for key in ("kernel", "bias"))
    starts, step = [arrays(variables)] * 3, jax.jit(algorithm.step)
    for _ in range(3):
        state, _ = step(state, DATA, cohort)
        trained = [
            numpy_client(kernel, bias, own, rows, trains_a=name != "ffa")
            for own, rows in zip(starts, HOLDINGS, strict=True)
        ]
        mean = tuple(np.average(each, 0, SIZES) for each in zip(*trained, strict=True))
        merged = np.average([kernel + SCALE * a @ b for a, b, *_ in trained], 0, SIZES)
        starts = [(mean[0], *own[1:]) if name == "fedsa" else mean for own in trained]
        if name == "fedex":
            kernel = merged - SCALE * mean[0] @ mean[1]
    shared = 1 if name == "fedsa" else 4
    assert_close(arrays(state.variables)[:shared], mean[:shared], 1e-5)
    gap = np.abs(lora.merge(state.variables)["params"]["hidden"]["kernel"] - merged).max()
    assert gap < 1e-6 if name in ("ffa", "fedex") else gap > 1e-3
