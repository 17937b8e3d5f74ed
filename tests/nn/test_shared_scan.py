"""The scan that the cores share, against NumPy, and whole rounds on several numbers of cores."""

import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedjax_act.nn.kernels import scan_workers
from fedjax_act.nn.kernels.shared_scan import shared_scan

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="only a CPU shares a scan")

STEPS = 12
# Terms of very different sizes, so that any other order of adding them rounds differently.
TERMS = np.random.default_rng(0).lognormal(sigma=4, size=(STEPS, 37)).astype(np.float32)
SIZES = np.arange(STEPS) * 5 % 7


def summed(terms, sizes, skips_empty=False):
    """Adds the terms up. A step lasts as long as its size says, so the small ones end early."""

    def step(total, number):
        turns = jax.lax.fori_loop(0, 3000 * sizes[number], lambda _, x: jnp.cos(x), 1.0)
        return total + terms[number], (number + 1, turns > 0, terms[number, :3])

    return shared_scan(step, terms[0], jnp.asarray(sizes), skips_empty)


compiled_sum = jax.jit(summed, static_argnames="skips_empty")


def from_largest(terms, sizes):
    total = np.zeros_like(terms[0])
    for number in np.argsort(-np.asarray(sizes), kind="stable"):
        total += terms[number]
    return total


def is_shared(lowered):
    return "fedjax_act_scan" in lowered.as_text()


@given(st.lists(st.integers(0, 9), min_size=STEPS, max_size=STEPS), st.booleans())
def test_terms_are_added_from_the_largest_step_and_rows_keep_their_place(sizes, skips_empty):
    sizes = np.array(sizes)
    total, (numbers, flags, firsts) = compiled_sum(TERMS, sizes, skips_empty)
    ran = (sizes > 0) | (not skips_empty)
    np.testing.assert_array_equal(total, from_largest(TERMS * ran[:, None], sizes))
    np.testing.assert_array_equal(numbers, np.arange(1, STEPS + 1) * ran)
    np.testing.assert_array_equal(flags, ran)
    np.testing.assert_array_equal(firsts, TERMS[:, :3] * ran[:, None])


def test_workers_without_room_for_their_terms_go_on_after_a_long_step():
    terms = np.repeat(TERMS[:, :1], 2_200_000, axis=1)  # Two of these exceed a worker's room.
    sizes = np.where(np.arange(STEPS) == 4, 2000, 1)
    np.testing.assert_array_equal(compiled_sum(terms, sizes)[0], from_largest(terms, sizes))


def test_double_precision_stays():
    terms = TERMS.astype(np.float64) / 3
    with jax.enable_x64(True):
        np.testing.assert_array_equal(compiled_sum(terms, SIZES)[0], from_largest(terms, SIZES))


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.int4, bool])
def test_operands_may_be_keys_empty_or_of_a_narrow_type(dtype):
    def draws(key, values, nothing):
        def step(_, number):
            drawn = jax.random.bits(jax.random.fold_in(key, number))
            return None, (drawn, values.astype(int)[number], nothing)

        return shared_scan(step, None, jnp.ones(3))[1]

    key, values = jax.random.key(1), jnp.array([1, 0, 1], dtype)
    drawn, read, nothing = jax.jit(draws)(key, values, np.zeros((0, 2)))
    expected = [jax.random.bits(jax.random.fold_in(key, number)) for number in range(3)]
    np.testing.assert_array_equal(drawn, expected)
    assert (read.tolist(), nothing.shape) == ([1, 0, 1], (3, 0, 2))


def test_under_vmap_each_member_adds_in_the_order_of_the_steps():
    terms, sizes = np.stack([TERMS, 3 * TERMS]), np.stack([SIZES + 1, SIZES[::-1]])
    both = jax.jit(jax.vmap(summed))
    assert is_shared(both.lower(terms, sizes))
    totals, (_, _, firsts) = both(terms, sizes)
    np.testing.assert_array_equal(totals, [from_largest(each, np.ones(STEPS)) for each in terms])
    np.testing.assert_array_equal(firsts, terms[:, :, :3])


def test_it_can_be_differentiated_and_exported():
    def squares(terms):
        total, _ = shared_scan(lambda t, n: (t + terms[n] ** 2, None), terms[0], jnp.ones(STEPS))
        return total.sum()

    np.testing.assert_allclose(jax.grad(squares)(TERMS), 2 * TERMS, rtol=1e-6)
    exported = jax.export.export(jax.jit(squares))(TERMS)
    assert "custom_call" not in exported.mlir_module()
    np.testing.assert_allclose(exported.call(TERMS), (TERMS**2).sum(), rtol=1e-5)


def test_steps_may_call_python():
    seen = []

    def asking(_, number):
        return None, jax.pure_callback(np.negative, jax.ShapeDtypeStruct((), np.int32), number)

    def telling(_, number):
        return None, jax.debug.callback(lambda n: seen.append(int(n)), number, ordered=True)

    assert shared_scan(asking, None, jnp.ones(3))[1].tolist() == [0, -1, -2]
    shared_scan(telling, None, jnp.ones(3))
    jax.effects_barrier()
    assert seen == [0, 1, 2]


def test_a_step_may_hold_large_constants():
    def step(total, number):
        return total + jnp.asarray(TERMS)[number], None

    scan = jax.jit(lambda sizes: shared_scan(step, TERMS[0], sizes)[0])
    assert is_shared(scan.lower(SIZES))
    np.testing.assert_array_equal(scan(SIZES), from_largest(TERMS, SIZES))


def test_workers_read_the_operands_where_they_are(monkeypatch):
    terms, read = jnp.asarray(TERMS), []
    load = scan_workers.load_worker

    def watched(program):
        worker = load(program)

        def execute(*arguments):
            read.extend(argument.unsafe_buffer_pointer() for argument in arguments)
            return worker.execute(*arguments)

        return worker._replace(execute=execute)

    monkeypatch.setattr(scan_workers, "load_worker", watched)
    jax.block_until_ready(compiled_sum(terms, SIZES))
    assert terms.unsafe_buffer_pointer() in read


def test_a_workers_error_is_the_scans(monkeypatch):
    def execute(*_):
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory")

    load = scan_workers.load_worker
    monkeypatch.setattr(scan_workers, "load_worker", lambda p: load(p)._replace(execute=execute))
    with pytest.raises(jax.errors.JaxRuntimeError, match="RESOURCE_EXHAUSTED: Out of memory"):
        jax.block_until_ready(compiled_sum(TERMS, SIZES))


ROUNDS = """
import hashlib, flax.linen as nn, jax, numpy as np, optax, fedjax_act as fa

random = np.random.default_rng(0)
x = random.normal(size=(900, 1000)).astype("f")
data = {"x": x, "y": x[:, :5].argmax(axis=1)}
clients = fa.Clients.from_indices(np.split(np.arange(900), [10, 500, 500, 530, 700, 720]))
model = nn.Sequential([nn.Dense(64), nn.LayerNorm(), nn.relu, nn.Dense(5)])
variables = jax.jit(model.init)(jax.random.key(0), data["x"][:1])
algorithm = fa.fedavg(fa.task_loss(fa.Classification(), model), optax.sgd(0.1), batch_size=100)

@jax.jit
def round(state, data):
    state, _ = algorithm.step(state, data, clients.cohort(range(7)))
    return state, fa.evaluate(model, state.variables, data)["loss"]

state = algorithm.init(jax.random.key(1), variables)
print(round.lower(state, data).as_text().count("custom_call @fedjax_act_scan"))
for _ in range(3):
    state, loss = round(state, data)
weights = b"".join(map(bytes, jax.tree.leaves(state.variables)))
print(float(loss), hashlib.sha256(weights).hexdigest())
for _ in range(20):  # Python exits while these are in flight.
    state, loss = round(state, data)
"""


def printed_by_rounds(**environment):
    command, environment = [sys.executable, "-c", ROUNDS], os.environ | environment
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    return done.stdout.split()


def test_rounds_have_the_same_bits_on_any_number_of_cores_and_agree_with_a_plain_scan():
    scans, loss, weights = printed_by_rounds(PJRT_NPROC="1")
    assert printed_by_rounds(PJRT_NPROC="5") == [scans, loss, weights]
    plain_scans, plain_loss, _ = printed_by_rounds(FEDJAX_ACT_KERNELS="jax")
    assert (scans, plain_scans) == ("2", "0")
    assert float(loss) == pytest.approx(float(plain_loss), rel=1e-4)
