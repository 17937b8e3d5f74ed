import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression

import fedjax_act as fa
from fedjax_act.nn.cost import count_cost
from fedjax_act.nn.norms import NORMS

pytestmark = pytest.mark.quick

KEY = jax.random.key(0)
FAMILIES = [fa.ConvNet, fa.ResNet, fa.VGG16, fa.MobileNetV2]


@pytest.mark.parametrize(
    ("model", "parameters"),
    [
        (fa.ResNet(classes=10), 269_722),
        (fa.ResNet(classes=10, depth=32), 464_154),
        (fa.ResNet(classes=10, depth=44), 658_586),
        (fa.VGG16(classes=10), 14_728_266),
        (fa.MobileNetV2(classes=1000), 3_504_872),
    ],
)
def test_parameter_counts_are_the_standard_ones(model, parameters):
    assert count_cost(model, (32, 32, 3))[0].parameters == parameters


@pytest.mark.parametrize(("family", "norm"), list(zip(FAMILIES * 3, NORMS, strict=False)))
def test_any_family_takes_odd_images_widths_and_bfloat16(family, norm):
    model = family(classes=3, norm=NORMS[norm], width=3, dtype=jnp.bfloat16)
    logits, variables = jax.eval_shape(
        model.init_with_output, KEY, np.zeros((2, 7, 5, 1), np.uint8)
    )
    assert logits.shape == (2, 3)
    assert {leaf.dtype for leaf in jax.tree.leaves((logits, variables))} == {np.dtype("float32")}


@pytest.mark.parametrize(
    ("family", "options", "uses"),
    [
        (fa.ResNet, {}, 19),
        (fa.ResNet, {"block_act": jax.nn.relu}, 1),
        (fa.VGG16, {}, 13),
        (fa.MobileNetV2, {}, 35),
    ],
)
def test_where_the_activation_goes(family, options, uses):
    calls = []
    model = family(classes=2, act=lambda x: calls.append(x.shape) or x, norm=None, **options)
    jax.eval_shape(model.init, KEY, np.zeros((1, 32, 32, 3), np.uint8))
    assert len(calls) == uses


def test_an_impossible_resnet():
    with pytest.raises(fa.InputError, match=r"6n \+ 2"):
        fa.ResNet(classes=10, depth=18)


def test_the_linear_model_is_logistic_regression(tmp_path):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(300, 4))
    y = (x @ [1, -1, 0.5, 0] + rng.logistic(size=300) > 0).astype(int)
    data = fa.load_dataset({"x_train": x, "y_train": y, "x_test": x, "y_test": y})
    whole_batch = {"batch_size": 300, "local_steps": 200, "rounds": 1, "lr": 0.5, "weight_decay": 0}
    run = fa.run(
        dataset=data,
        model="linear",
        norm="pn",
        algorithm="centralized",
        out=tmp_path,
        **whole_batch,
    )
    assert run.config["norm"] == "none"
    logits = run.model(data).apply(run.variables, data.test["x"])
    expected = LogisticRegression(C=1e9, tol=1e-8).fit(x, y).predict_proba(x)
    np.testing.assert_allclose(jax.nn.softmax(logits), expected, atol=1e-3)


def test_the_cost_counts_each_step_of_a_loop_and_attention():
    class Own(nn.Module):
        @nn.compact
        def __call__(self, x):
            x = nn.RNN(nn.GRUCell(4))(x)
            return nn.Dense(2)(nn.MultiHeadDotProductAttention(1)(x)[:, -1])

    recurrent = 5 * 3 * (3 + 4) * 4  # steps, gates, inputs, units
    attention = 4 * 5 * 4 * 4 + 2 * 5 * 5 * 4  # projections, then scores and their use
    assert count_cost(Own(), (5, 3))[0].operations == 2 * (recurrent + attention + 4 * 2)
