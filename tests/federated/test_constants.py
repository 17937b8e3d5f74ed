"""What training does not change is never sent, clipped, noised or counted."""

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import fedjax_act as fa

TABLE = np.linspace(-1, 1, 9, dtype=np.float32)
NOISY = {
    "privacy": {"privacy": fa.Privacy(clip=1.0, noise=1.0, cohort=2, clients=2)},
    "attack": {"attack": fa.noise_attack(), "attackers": [0], "aggregator": fa.centered_clip()},
}


def one_round(loss, variables, optimizer=None, **options):
    algorithm = fa.fedavg(loss, optimizer or optax.sgd(0.1), batch_size=2, **options)
    state = algorithm.init(jax.random.key(0), variables, clients=2)
    cohort = fa.Clients.from_indices([[0, 1], [2, 3]]).cohort([0, 1])
    return jax.jit(algorithm.step)(state, jnp.arange(4.0), cohort)


@pytest.mark.quick
@pytest.mark.parametrize("stages", NOISY.values(), ids=NOISY)
def test_constants_of_any_type_stay_and_statistics_move(stages):
    tables = {"floats": TABLE, "mask": TABLE > 0, "bias": np.float32([0, -np.inf])}
    tables["hashes"] = np.int32([2**30 + 1, 7])

    def loss(variables, key, batch, mask):
        own = variables["tables"]
        factor = own["floats"].sum(where=own["mask"]) * jnp.exp(own["bias"]).sum()
        statistics = {"tables": own, "seen": {"mean": batch.mean()}}
        return fa.LossOutput(
            loss=factor * variables["params"] * batch.mean(), statistics=statistics
        )

    variables = {"params": 0.0, "tables": tables, "seen": {"mean": 0.0}, "unused": TABLE}
    state, info = one_round(loss, variables, **stages)
    chex.assert_trees_all_equal(state.variables["tables"], tables, strict=True)
    np.testing.assert_array_equal(state.variables["unused"], TABLE)
    assert state.round == 1 and state.variables["seen"]["mean"] != 0
    assert info.upload_bytes == info.download_bytes == 8
    plain = one_round(loss, variables)[0].variables["params"]
    assert plain == pytest.approx(-0.1 * 2.5 * 1.5)


@pytest.mark.quick
def test_parameters_without_a_gradient_or_a_step_get_no_noise():
    def loss(variables, key, batch, mask):
        p = variables["params"]
        return (p["moves"] + p["masked"]) * jax.lax.stop_gradient(p["stopped"]) * batch.mean()

    params = dict.fromkeys(("moves", "masked", "stopped", "unused"), 1.0)
    optimizer = optax.selective_transform(
        optax.sgd(0.1), freeze_mask={name: name == "masked" for name in params}
    )
    state, info = one_round(loss, {"params": params}, optimizer, **NOISY["privacy"])
    assert [name for name, value in state.variables["params"].items() if value != 1] == ["moves"]
    assert info.upload_bytes == 4


class WithNnxTable(nnx.Module):
    def __init__(self, rngs):
        self.table, self.head = nnx.Variable(jnp.array(TABLE)), nnx.Linear(9, 3, rngs=rngs)

    def __call__(self, x):
        return self.head(x.reshape(len(x), -1) + self.table[None])


class Positions(nn.Module):
    @nn.compact
    def __call__(self, x):
        return x + self.variable("tables", "table", jnp.array, TABLE).value[None]


class WithLinenTable(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.Dense(3)(nn.remat(Positions)()(x.reshape(len(x), -1)))


@pytest.mark.parametrize("model", [WithNnxTable, WithLinenTable])
def test_a_models_table_in_a_private_run(model, stripes, tmp_path):
    options = {"preset": "quick", "dataset": stripes, "participation": 1, "rounds": 2}
    run = fa.run(**options, model=model, dp_noise=1, out=tmp_path, quiet=True)
    [table] = jax.tree.leaves({**run.variables, "params": None})
    np.testing.assert_array_equal(table, TABLE)
    assert run.metrics[0]["bytes_up"] == run.metrics[0]["bytes_down"] == 20 * 4 * (9 * 3 + 3)


def test_fixbns_frozen_statistics_get_no_noise(stripes, tmp_path):
    options = {"preset": "quick", "dataset": stripes, "model": "mlp", "width": 4, "norm": "fixbn"}
    options |= {"participation": 1, "rounds": 3, "fixbn_round": 2, "keep_rounds": [1, 2]}
    run = fa.run(**options, dp_noise=1, out=tmp_path, quiet=True)
    first, second = (fa.load_run(tmp_path, round=n).variables["batch_stats"] for n in (1, 2))
    chex.assert_trees_all_equal(run.variables["batch_stats"], second)
    assert first["dense1_norm"]["mean"][0] != second["dense1_norm"]["mean"][0]
    assert np.diff([line["bytes_up"] for line in run.metrics]).tolist() == [0, -20 * 4 * 16]
