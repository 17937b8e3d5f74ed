"""Random keys are folded from what they are for, never split in sequence.

A draw then depends on neither chunk size, padding nor what ran before.
"""

import enum

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike


class Purpose(enum.IntEnum):
    """These numbers decide every result: add to them, never renumber."""

    PARTITION = 0
    WEIGHTS = 1
    COHORT = 2
    TRAINING = 3
    SHUFFLE = 4
    AUGMENT = 5
    LOSS = 6
    CALIBRATION = 7
    RESIDUALS = 8
    LANDSCAPE = 9
    RULE_CLIENT = 10
    RULE_STEP = 11
    RULE_SERVER = 12
    ATTACKERS = 13
    ATTACK = 14
    CLIENT_TRANSFORM = 15
    AGGREGATOR = 16
    PRIVACY = 17
    SERVER_TRANSFORM = 18
    SECRET = 19
    FIT = 20
    UNSEEN = 21
    SPEEDS = 22
    JOB = 23
    FAILURE = 24


def derive(key: jax.Array, purpose: Purpose, *counters: ArrayLike) -> jax.Array:
    """Returns the key for `purpose` at, say, (round, client id, epoch, step)."""
    for number in (int(purpose), *counters):
        key = jax.random.fold_in(key, number)
    return key


def with_secret(key: jax.Array, round: ArrayLike, secret: jax.Array) -> jax.Array:
    """Returns a round's key that follows the 32-bit words of `secret`.

    A key has only 64 bits. The secret goes in after the round, so that to guess one round's key
    tells nothing of another's.
    """
    return derive(key, Purpose.SECRET, round, *secret)


def per_position(key: jax.Array, count: int) -> jax.Array:
    """Returns `count` keys, of which the first stay the same when `count` grows."""
    return jax.vmap(jax.random.fold_in, (None, 0))(key, jnp.arange(count))
