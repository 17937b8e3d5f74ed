import flax.linen as nn
import jax
import numpy as np
import pytest

from fedjax_act.nn.layers import max_pool

pytestmark = [pytest.mark.quick, pytest.mark.usefixtures("either_path")]


def test_values_and_gradients_equal_flaxs_also_at_ties():
    x = np.float32(np.random.default_rng(0).integers(3, size=(2, 7, 6, 5)))
    ours, ours_back = jax.vjp(max_pool, x)
    flaxs, flaxs_back = jax.vjp(lambda x: nn.max_pool(x, (2, 2), (2, 2)), x)
    np.testing.assert_array_equal(ours, flaxs)
    np.testing.assert_array_equal(ours_back(1 + ours), flaxs_back(1 + ours))


@pytest.mark.parametrize("position", range(4))
def test_a_nan_is_not_hidden(position):
    x = np.where(np.arange(4) == position, np.nan, 1.0).reshape(1, 2, 2, 1)
    assert np.isnan(max_pool(x)).all()
