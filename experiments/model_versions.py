"""How many versions of the model FedAvg and FedBuff make by time 200, under published delays.

The delays are those of research/fedrevive in NVIDIA's NVFlare. The model is one number, since no
time depends on it.

From the repository's root: python -m experiments.model_versions
"""

import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax

import fedjax_act as fa

SEEDS, TIME = 10, 200
_CLIENTS, _AT_WORK, _BUFFER = 1000, 100, 2
_ROUNDS = {"fedavg": 50, "fedbuff": 7000}  # Both go beyond that time.


def delays(job: fa.Job) -> fa.JobTime:
    """Each client has a mean time for its training and for its upload, around which jobs vary."""
    of_training, of_upload = jax.random.split(job.client_key)
    mean_training = jax.random.choice(of_training, jnp.array([1.0, 1.3, 1.3, 1.6]))
    mean_upload = jax.random.choice(of_upload, jnp.array([0.15, 0.25]))
    of_training, of_upload = jax.random.split(job.key)
    return fa.JobTime(
        download=0.1,
        training=mean_training * jax.random.exponential(of_training),
        upload=mean_upload + jax.random.uniform(of_upload, minval=-0.02, maxval=0.02),
    )


def count_versions(method: str) -> list[int]:
    """Returns for each seed the number of rounds that have ended by `TIME`."""
    clients, data = fa.Clients.from_indices(np.arange(_CLIENTS)[:, None]), jnp.ones(_CLIENTS)
    rule = fa.FedBuff() if method == "fedbuff" else fa.Rule()
    algorithm = fa.federate(rule, _loss, optax.sgd(0.01), batch_size=1)
    if method == "fedbuff":
        driver = fa.asynchronous(
            algorithm, clients, concurrency=_AT_WORK, buffer=_BUFFER, timing=delays
        )
    else:
        driver = fa.synchronous(algorithm, clients, cohort=_AT_WORK, timing=delays)

    @jax.jit
    def clocks(seed: int) -> jax.Array:
        state = driver.start(algorithm.init(jax.random.key(seed), {"params": 1.0}), data)
        _, infos = jax.lax.scan(lambda s, _: driver.step(s, data), state, length=_ROUNDS[method])
        return infos.timeline.clock

    times = np.array([clocks(seed) for seed in range(SEEDS)])
    assert (times[:, -1] > TIME).all()
    return (times <= TIME).sum(1).tolist()


def _loss(variables: dict[str, jax.Array], *_: jax.Array) -> jax.Array:
    return variables["params"] ** 2


if __name__ == "__main__":
    counts = {method: count_versions(method) for method in _ROUNDS}
    (Path(__file__).parent / "results" / "model-versions.json").write_text(
        json.dumps(counts) + "\n"
    )
    print(counts)
