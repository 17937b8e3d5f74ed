import jax
import numpy as np
import pytest

needs_kernels = pytest.mark.skipif(
    jax.default_backend() != "cpu", reason="the compiled kernels need JAX_PLATFORMS=cpu"
)


def normal(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def relative_error(actual, expected):
    """As a share of the largest entry."""
    assert actual.shape == expected.shape
    actual, expected = np.asarray(actual, float), np.asarray(expected, float)
    return np.abs(actual - expected).max() / (np.abs(expected).max() or 1)


def assert_close(actual, expected, tolerance):
    errors = jax.tree.map(relative_error, actual, expected)
    assert all(error < tolerance for error in jax.tree.leaves(errors)), errors


def calls_kernels(program):
    """How many times a compiled program calls the compiled kernels."""
    return program.as_text().count('custom_call_target="fedjax_act_layer')
