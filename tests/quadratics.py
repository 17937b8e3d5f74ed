"""Every algorithm on clients whose loss is `curvature / 2 * (w - centre)^2`, in two variables."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np

import fedjax_act as fa
from fedjax_act.config.assembly import resolve_parts
from fedjax_act.config.config import Config
from fedjax_act.config.form import Form
from fedjax_act.config.hyperparameters import hyperparameters_of
from fedjax_act.config.parts.rule import ALGORITHMS
from fedjax_act.config.settle import resolve
from fedjax_act.config.user_code import UserCode

# The rules of LoRA need a model with adapters, which test_lora.py has.
NAMES = [name for name in ALGORITHMS if name != "centralized" and not name.endswith("-lora")]
SIZES = np.array([2, 7, 0, 3, 12])
CURVATURES = np.array([[1, 3], [2, 0.5], [9, 9], [4, 1], [0.5, 2]])
CENTRES = np.array([[1, -2], [3, 0], [9, 9], [-1, 4], [0.5, 1]])
OWNERS = np.arange(5).repeat(SIZES)
DATA = {"curvature": np.float32(CURVATURES[OWNERS]), "centre": np.float32(CENTRES[OWNERS])}
DATA["y"] = np.arange(len(OWNERS)) % 2
CLIENTS = fa.natural_split(OWNERS, clients=5)
COHORTS = np.array([[1, 2, 4], [0, 1, 3], [0, 3, 4], [1, 3, 4]])
BATCH, EPOCHS, MU, SERVER_RATE = 2, 2, 0.3, 0.2


def weights(variables):
    return jnp.stack([variables["params"]["dense"]["kernel"], variables["params"]["norm"]["scale"]])


def loss(variables, key, batch, mask):
    terms = batch["curvature"] / 2 * (weights(variables)[None] - batch["centre"]) ** 2
    return terms.sum(1).mean(where=mask)


def make(
    name,
    rate=0.05,
    momentum=0.5,
    loss=loss,
    aggregation="samples",
    sizes=(BATCH, EPOCHS),
    keep_momentum=False,
    **options,
):
    """As a run builds it. The rate falls by 1% after each of the first three rounds."""
    has_head = "layers" in ALGORITHMS[name].parameters and name != "fedproto"
    config = Config(
        algorithm=name,
        algorithm_args={"layers": "norm"} if has_head else {},
        server_lr=SERVER_RATE if ALGORITHMS[name].server else 1,
        prox_mu=MU,
        momentum=momentum,
        keep_momentum=keep_momentum,
        weight_decay=0,
        lr_milestones=(1, 2, 3),
        lr_decay=0.99,
        aggregation=aggregation,
        batch_size=sizes[0],
        local_epochs=sizes[1],
    )
    config = resolve(replace(config, norm="bn"))
    parts = resolve_parts(config, Form(shape=(2,), classes=1, outputs=1), UserCode())
    algorithm = parts.algorithm(hyperparameters_of(config) | {"lr": rate}, loss, **options)
    if name != "fedproto":
        return algorithm

    def init(key, variables, clients):  # Its prototypes take their shape from the head.
        params = variables["params"] | {"head": {"kernel": jnp.ones((2, 2))}}
        return algorithm.init(key, {"params": params}, clients=clients)

    return replace(algorithm, init=init)


def start(algorithm):
    params = {"dense": {"kernel": 0.0}, "norm": {"scale": 0.0}}
    return algorithm.init(jax.random.key(0), {"params": params}, clients=5)


def noisy_loss(variables, key, batch, mask):
    """Depends on the key of every step."""
    noise = jax.random.uniform(key)
    logits = noise * batch["centre"] * weights(variables)[None]
    value = loss(variables, key, batch, mask) * noise
    return fa.LossOutput(loss=value, logits=logits, features=jnp.cos(logits + batch["centre"]))


def scanned(algorithm, state=None, cohorts=COHORTS, clients=CLIENTS):
    def step(state, ids):
        return algorithm.step(state, DATA, clients.cohort(ids))

    state = jax.lax.scan(step, start(algorithm) if state is None else state, cohorts)[0]
    return replace(state, key=jax.random.key_data(state.key))
