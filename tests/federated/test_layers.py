"""Which layers a pattern names, for freezing and for the layers that stay with a client."""

import jax
import numpy as np
import optax
import pytest

import fedjax_act as fa
from fedjax_act.federated.layers import matching
from fedjax_act.trees import leaf_paths

pytestmark = pytest.mark.quick

NAMES = "fc/kernel fc/bias fc_out/kernel fc_1/bias block/fc/kernel layer1_0_conv1/kernel"
PATHS = [tuple(name.split("/")) for name in f"{NAMES} layer10_0_conv1/kernel".split()]


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("fc", "fc/kernel fc/bias"),
        ("fc/*", "fc/kernel fc/bias"),
        ("fc.bias", "fc/bias"),
        ("fc_out", "fc_out/kernel"),
        ("fc*", "fc/kernel fc/bias fc_out/kernel fc_1/bias"),
        ("*/bias", "fc/bias fc_1/bias"),
        ("block.fc", "block/fc/kernel"),
        ("layer1", "layer1_0_conv1/kernel"),
        ("layer1.0.conv1", "layer1_0_conv1/kernel"),
        ("f", ""),
    ],
)
def test_a_pattern_names_whole_layers(pattern, expected):
    assert ["/".join(path) for path in matching(PATHS, pattern)] == expected.split()


def kept_by(rule, freeze):
    dense, norm = {"kernel": np.ones(1), "bias": np.ones(1)}, {"scale": 1.0, "bias": 0.0}
    params = {"fc": dense, "fc_out": dense, "norm": norm, "head": dense}
    variables = {"params": params, "tables": {"fc": {"positions": np.ones(2)}}}
    algorithm = fa.federate(rule, None, optax.sgd(1), batch_size=1, freeze=freeze)
    memory = algorithm.init(jax.random.key(0), variables, clients=1).client_memory
    return sorted("/".join(path[1:]) for path in leaf_paths(memory.get("own", memory)))


def test_clients_keep_the_same_layers_whatever_is_frozen():
    assert kept_by(fa.FedBN(), ()) == kept_by(fa.FedBN(), "*/kernel") == ["norm/bias", "norm/scale"]
    assert kept_by(fa.FedBN(), "*/scale") == ["norm/bias"]
    assert kept_by(fa.FedPer("fc.bias"), "fc_out") == ["fc/bias"]
    with pytest.raises(fa.InputError, match="no layer 'head' that trains"):
        kept_by(fa.FedPer(), "head")
