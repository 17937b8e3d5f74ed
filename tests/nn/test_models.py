import jax
import jax.numpy as jnp
import numpy as np
import pytest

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
