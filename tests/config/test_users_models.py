"""An ordinary Flax model trains correctly, or is refused with the cause."""

import warnings
from contextlib import nullcontext

import chex
import jax
import numpy as np
import optax
import pytest

import fedjax_act as fa
from fedjax_act.cli.main import execute
from fedjax_act.trees import leaf_paths
from tests import flax_styles as styles

LINEN = "TrainingField RequiredField Merged Inference sequential DropPath Remat Scanned Jitted"
NNX = "CNN bridged nnx_instance KeyedCall ScannedNNX"


@pytest.fixture
def options(stripes, tmp_path):
    return {"preset": "quick", "dataset": stripes, "out": tmp_path / "run", "quiet": True}


@pytest.mark.parametrize("name", [*LINEN.split(), "Annotated", *NNX.split()])
def test_each_style_trains_in_training_mode_and_is_tested_out_of_it(options, name):
    with warnings.catch_warnings(action="error", category=UserWarning):
        run = fa.run(**options, model=f"tests.flax_styles:{name}", rounds=3, eval_every=3)
    assert run.config["norm"] == "bn"
    assert run.summary["final_accuracy"] > 0.9
    for leaf in jax.tree.leaves(run.variables["batch_stats"]):
        assert not np.isin(leaf, (0, 1)).any()

    data = fa.load_dataset(options["dataset"])
    loss = jax.jit(fa.classifier(run.model(data)))
    batch, mask = {name: rows[:8] for name, rows in data.test.items()}, np.arange(8) < 6
    first, other_key = (loss(run.variables, jax.random.key(n), batch, mask) for n in (0, 1))
    assert first.loss != other_key.loss
    batch["x"] = np.where(mask[:, None, None, None], batch["x"], 255)
    assert loss(run.variables, jax.random.key(0), batch, mask).loss == pytest.approx(first.loss)


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("still", "statistics do not move"),
        ("always training", "in testing it .* changes its variables"),
        ("no dropout", "dropout stays off"),
        ("always dropout", "in testing it draws"),
        ("pooled", "depend on the rest of its batch"),
        ("grows", "grows with each call"),
    ],
)
def test_a_model_in_the_wrong_mode_is_refused(options, fault, cause):
    with pytest.raises(fa.InputError, match=f"^`model` .*{cause}"):
        fa.run(**options, model=styles.Odd(fault))
    assert not options["out"].exists()


@pytest.mark.parametrize(
    ("model", "doubt"),
    [
        (styles.Odd("softmax"), "ends in softmax"),
        (styles.Odd("sigmoid"), "ends in a sigmoid"),
        (styles.OwnBatchNorm(), "counts the padding"),
        (styles.Odd("log"), None),
        (styles.Odd("none"), None),
    ],
)
def test_a_model_that_would_train_wrongly_is_refused(options, model, doubt):
    with pytest.raises(fa.InputError, match=doubt) if doubt else nullcontext():
        fa.run(**options, model=model, dry_run=True)
    assert fa.run(**options, model=model, lenient=True, dry_run=True).config["lenient"]


def test_the_pure_loss_sets_the_mode_or_warns():
    key, batch = jax.random.key(0), {"x": np.ones((2, 3, 3, 1), np.float32), "y": np.zeros(2, int)}

    def statistics(model):
        variables = model.init({"params": key, "dropout": key}, batch["x"])
        output = fa.classifier(model)(variables, key, batch, np.ones(2, bool))
        return jax.tree.leaves(output.statistics["batch_stats"])

    for model in (styles.TrainingField(), styles.bridged()):
        assert not np.isin(statistics(model), (0, 1)).any()
    with pytest.warns(UserWarning, match="do not move"):
        statistics(styles.Odd("still"))


@pytest.mark.quick
def test_fedbn_keeps_a_norm_that_has_only_a_bias():
    variables = jax.eval_shape(styles.BiasOnly().init, jax.random.key(0), np.ones((1, 3, 3, 1)))
    algorithm = fa.fedbn(fa.classifier(styles.BiasOnly()), optax.sgd(0.1), batch_size=2)
    state = jax.eval_shape(lambda v: algorithm.init(jax.random.key(0), v, clients=2), variables)
    assert leaf_paths(state.client_memory["own"]) == [("params", "GroupNorm_0", "bias")]


@pytest.mark.parametrize("own", [{"norm": "pn"}, {"algorithm": "fedbn"}], ids=str)
def test_an_nnx_model_and_its_linen_twin_train_to_the_same_numbers(options, own, tmp_path):
    """With BatchNorm, dropout, a padded last batch and the tuned convolution."""
    options = options | own | {"rounds": 2, "act": "tanh"}
    start = fa.run(**options, model=styles.Twin).folder
    linen, nnx = (
        fa.run(**options | {"out": tmp_path / model.__name__}, model=model, init=start)
        for model in (styles.Twin, styles.TwinNNX)
    )
    chex.assert_trees_all_close(nnx.variables, linen.variables, atol=1e-6)
    for name in ("train_loss", "test_loss", "client_accuracy_mean"):
        assert nnx.metrics[-1][name] == pytest.approx(linen.metrics[-1][name], rel=1e-5)
    assert linen.metrics[-1]["test_loss"] < fa.load_run(start).metrics[-1]["test_loss"]
    assert execute(["analyze", str(nnx.folder), "--only=cka"]) == 0
