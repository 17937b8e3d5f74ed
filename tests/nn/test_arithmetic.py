"""Compiled products and random bits against NumPy and plain JAX. `.ci/kernels` runs these too."""

import sys
from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.sharding import Mesh, PartitionSpec

import fedjax_act as fa
from fedjax_act.nn.kernels.arithmetic import with_compiled_arithmetic
from fedjax_act.nn.kernels.build import kernel_choice
from fedjax_act.nn.kernels.contraction import Labels, contract
from fedjax_act.tracing import flattened
from tests.arrays import assert_close, needs_kernels, normal
from tests.nn.threads import assert_same_on_any_threads

pytestmark = [pytest.mark.quick, needs_kernels]


def rewritten(function):
    return lambda *arguments: with_compiled_arithmetic(lambda: function(*arguments))


def calls(handler, function, *arguments):
    text = jax.jit(function).lower(*arguments).as_text(dialect="hlo")
    return text.count(f'custom_call_target="fedjax_act_{handler}')


def product(formula):
    return partial(contract, labels=Labels(*(tuple(map(ord, each)) for each in formula.split())))


def operands(formula, **sizes):
    return [normal(n, *map(sizes.get, each)) for n, each in enumerate(formula.split()[:2])]


def assert_products_equal_numpy(cases):
    arrays = [operands(formula, **sizes) for formula, sizes in cases]
    products = [product(formula) for formula, _ in cases]
    results = jax.jit(lambda pairs: [f(*pair) for f, pair in zip(products, pairs, strict=True)])(
        arrays
    )
    for (formula, sizes), (a, b), result in zip(cases, arrays, results, strict=True):
        expected = np.einsum("{},{}->{}".format(*formula.split()), a.astype(float), b)
        bound = 2e-6 * (1 + np.abs(expected).max(initial=0))
        np.testing.assert_allclose(result, expected, atol=bound, err_msg=f"{formula} {sizes}")


@pytest.mark.parametrize("formula", ["mk kn mn", "mk nk mn"])
def test_rows_of_zeros_give_zeros_and_leave_the_others_as_they_are(formula):
    a, b = map(np.array, operands(formula, m=200, k=131, n=70))
    multiply = jax.jit(product(formula))
    for filled in (0, 1, 20, 90, 190):
        left = a * (np.random.default_rng(filled).permutation(200) < filled)[:, None]
        left[7, -1] = 0.5 if filled else 0  # Only its last entry shows that the row is filled.
        expected = np.einsum("{},{}->{}".format(*formula.split()), left.astype(float), b)
        np.testing.assert_allclose(multiply(left, b), expected, atol=1e-4)


@pytest.mark.parametrize("formula", ["mk kn mn", "mk nk mn", "km kn mn", "km nk mn", "mk kn nm"])
def test_a_matrix_product_equals_numpys_at_sizes_around_every_tile_and_block(formula):
    sizes = [1, 2, 3, 5, 6, 10, 13, 16, 31, 33, 49, 64, 67, 131, 259, 512]
    drawn = np.random.default_rng(0).choice(sizes, (24, 3)).tolist()
    chosen = [(10, 259, 1031), (7, 131, 70), (512, 13, 37), (40, 20, 16), (3, 0, 4), (0, 3, 4)]
    assert_products_equal_numpy(
        [(formula, dict(zip("mkn", each, strict=True))) for each in drawn + chosen]
    )


def test_a_product_with_axes_in_any_order_equals_numpys():
    random = np.random.default_rng(1)
    cases = []
    for _ in range(40):
        sizes = dict(zip("abmpnqkl", random.choice([1, 2, 3, 11], 8).tolist(), strict=True))
        used = {label for label in sizes if random.random() < 0.7}
        each = [sorted(used & set(labels)) for labels in ("abmpkl", "abnqkl", "abmpnq")]
        cases.append((" ".join("".join(random.permutation(own)) for own in each), sizes))
    cases = [case for case in cases if len(case[0].split()) == 3]
    sizes = {"b": 2, "h": 3, "m": 35, "k": 9, "n": 21}
    cases += [(formula, sizes) for formula in ("bmhk bnhk bhmn", "hbkm bkhn bmhn", "bmk hkn bhnm")]
    assert_products_equal_numpy(cases)


def test_attention_reads_its_heads_in_place():
    def attend(q, k, v):
        return jnp.einsum("bhqk,bkhd->bqhd", jnp.einsum("bqhd,bkhd->bhqk", q, k), v)

    gradient = jax.grad(lambda *arrays: (attend(*arrays) ** 2).sum(), (0, 1, 2))
    arrays = [normal(seed, 2, 13, 3, 7) for seed in range(3)]
    text = jax.jit(rewritten(gradient)).lower(*arrays).as_text()
    assert "dot_general" not in text
    assert_close(jax.jit(rewritten(gradient))(*arrays), jax.jit(gradient)(*arrays), 1e-5)


def test_a_weights_gradient_from_few_samples_is_left_for_xla_to_fuse():
    def gradient(x, dy):
        return x.mT @ dy

    few, more = (operands("km kn", k=k, m=300, n=200) for k in (10, 20))
    assert calls("product", rewritten(gradient), *few) == 0
    assert calls("product", rewritten(gradient), *more) == 1
    assert_close(jax.jit(rewritten(gradient))(*few), gradient(*few), 1e-6)
    stacks = operands("bkm bkn", b=2, k=3, m=130, n=140)
    assert_close(jax.jit(rewritten(gradient))(*stacks), gradient(*stacks), 1e-6)
    # A loop that Python unrolls adds up many such products, which would take long to compile.
    unrolled = rewritten(lambda x, dy: sum(gradient(step * x, dy) for step in range(9)))
    assert calls("product", unrolled, *few) == 8


@pytest.mark.parametrize(("axes", "products"), [((2,), 1), ((0, 1), 1), ((1,), 1), ((0, 2), 0)])
def test_a_large_arrays_sums_along_adjacent_axes_are_a_product(axes, products):
    x, sums = normal(0, 17, 33, 70), rewritten(partial(jnp.sum, axis=axes))
    assert calls("product", sums, x) == products
    assert_close(jax.jit(sums)(x), x.sum(axes, float), 1e-5)


def second_derivative(function):
    return jax.grad(lambda a, b: (jax.grad(lambda a: (function(a, b) ** 2).sum())(a) ** 2).sum(), 1)


def on_each_device(function):
    mesh, rows = Mesh(np.array(jax.devices()[:1]), "rows"), PartitionSpec("rows")
    return jax.shard_map(function, mesh=mesh, in_specs=(rows, PartitionSpec()), out_specs=rows)


TRANSFORMATIONS = {
    "jvp": lambda f: lambda a, b: jax.jvp(f, (a, b), (a + 1, b - 1)),
    "second derivative": second_derivative,
    "vmap": lambda f: lambda a, b: jax.vmap(f, (1, None))(jnp.stack([a, 2 * a], 1), b),
    "vmap of both": lambda f: lambda a, b: jax.vmap(f)(jnp.stack([a, -a]), jnp.stack([b, 3 * b])),
    "shard_map": on_each_device,
}


@pytest.mark.parametrize("name", TRANSFORMATIONS)
def test_a_rewritten_function_can_be_transformed(name):
    def function(a, b):
        key = jax.random.fold_in(jax.random.key(0), (a[0, 0] > 0).astype(int))
        return jnp.tanh(a @ b) + jax.random.uniform(key, (len(a), 1))

    a, b = normal(0, 9, 12), normal(1, 12, 11)
    ours, plain = (jax.jit(TRANSFORMATIONS[name](f)) for f in (rewritten(function), function))
    assert calls("product", ours, a, b)
    assert_close(ours(a, b), plain(a, b), 1e-5)


def test_an_exported_function_needs_no_kernels():
    def function(key, a):
        return a @ jax.random.normal(jax.random.split(jax.random.fold_in(key, 3))[1], (6, 2))

    arguments = jax.random.key(1), normal(0, 4, 6)
    exported = jax.export.export(jax.jit(rewritten(function)))(*arguments)
    assert "@fedjax_act_" not in exported.mlir_module()
    assert_close(exported.call(*arguments), jax.jit(function)(*arguments), 1e-6)


def test_other_types_and_plain_jax_keep_xlas_products():
    a = normal(0, 4, 4)
    assert not calls("product", rewritten(jnp.dot), *[a.astype(jnp.bfloat16)] * 2)
    with kernel_choice("jax"):
        assert not calls("product", rewritten(jnp.dot), a, a)


def test_products_are_found_inside_branches_loops_and_checkpoints():
    def function(a):
        a = lax.cond(a[0, 0] > 0, lambda: a @ a, lambda: a.T @ a)
        a = lax.while_loop(lambda x: abs(x).max() > 1, lambda x: 0.01 * x @ a, a)
        return jax.checkpoint(lambda x: x @ x.T)(a)

    a = normal(0, 5, 5)
    assert "dot_general" not in jax.jit(rewritten(function)).lower(a).as_text()
    assert_close(jax.jit(rewritten(function))(a), jax.jit(function)(a), 1e-5)


def products_in_scans(function, *arguments):
    """Returns how many products each scan of the rewritten function has in its body."""
    program = flattened(jax.make_jaxpr(rewritten(function))(*arguments), lambda _: False)
    scans = [each for each in program.operations if each.name == "scan"]
    return [str(scan.params["jaxpr"]).count("compiled_product") for scan in scans]


@pytest.mark.parametrize(("cell", "reverse"), [(nn.OptimizedLSTMCell, False), (nn.GRUCell, True)])
def test_a_recurrent_layers_gradient_is_unchanged(cell, reverse):
    model, x = nn.RNN(cell(12), reverse=reverse), normal(0, 2, 5, 9)
    shapes = jax.eval_shape(model.init, jax.random.key(0), x)
    variables = jax.tree.map(lambda leaf: 0.3 * normal(leaf.size, *leaf.shape), shapes)
    gradient = jax.grad(lambda *inputs: (model.apply(*inputs) ** 2).sum(), (0, 1))
    assert_close(jax.jit(rewritten(gradient))(variables, x), jax.jit(gradient)(variables, x), 1e-5)
    if cell is nn.OptimizedLSTMCell:  # Only the state's product waits for the step before.
        assert products_in_scans(gradient, variables, x) == [1, 1]


# Each is a step of a scan with a constant matrix, and the products that must stay in it.
STEPS = {
    "sum": (lambda w, total, x: (total + x.T @ x + (2 * x).T @ x, x), 0),
    "sum that is read": (lambda w, total, x: (total + x.T @ x, total), 1),
    "sum that is stacked": (lambda w, total, x: (total + x.T @ x,) * 2, 1),
    "term that is stacked": (lambda w, total, x: (total + (term := x.T @ x), term), 1),
    "sum that decays": (lambda w, total, x: (total / 2 + x.T @ x, x), 1),
    "sum of a function": (lambda w, total, x: (total + jnp.sin(x.T @ x), x), 1),
    "sum with a constant": (lambda w, total, x: (total + (x.T @ x + w), x), 1),
    "input's products": (lambda w, total, x: (total + (x @ w @ w).sum(), x), 0),
    "output's product": (lambda w, total, x: (total + 1, (x + total[:2]) @ w), 0),
    "rows beyond the matrix": (lambda w, total, x: (total, jnp.tile(x, (4, 1)) @ w), 1),
}


@pytest.mark.parametrize("name", STEPS)
def test_a_scan_loses_only_the_products_that_can_leave_it(name):
    step, staying = STEPS[name]

    def function(w, total, xs):
        return lax.scan(partial(step, w), total, xs, reverse=True, unroll=2)

    arguments = normal(0, 8, 8), normal(1, 8, 8), normal(2, 3, 2, 8)
    assert products_in_scans(function, *arguments) == [staying]
    ours, plain = (jax.jit(f)(*arguments) for f in (rewritten(function), function))
    assert_close(ours, plain, 1e-5)


def test_keys_and_bits_are_those_of_jax():
    def draw(key, number):
        keys = jax.random.split(jax.random.fold_in(key, number), (2, 9))
        folded = jax.vmap(jax.random.fold_in, (None, 0))(key, jnp.arange(19))
        bits = jax.vmap(partial(jax.random.bits, shape=(3, 47)))(keys[1])
        return jax.random.key_data(keys), jax.random.key_data(folded), bits, jax.random.bits(key)

    arguments = jax.random.split(jax.random.key(5), 3), np.array([0, 7, 2**32 - 1], np.uint32)
    ours = jax.jit(jax.vmap(rewritten(draw)))
    assert "while" not in ours.lower(*arguments).as_text()
    expected = jax.jit(jax.vmap(draw))(*arguments)
    jax.tree.map(np.testing.assert_array_equal, ours(*arguments), expected)
    without_kernels = jax.export.export(ours)(*arguments).call  # as on a GPU
    jax.tree.map(np.testing.assert_array_equal, without_kernels(*arguments), expected)


def test_other_generators_and_widths_are_left_to_jax():
    def bits(key, dtype=np.uint32):
        return jax.random.bits(key, (5,), dtype)

    key = jax.random.key(0)
    assert calls("threefry", rewritten(bits), key)
    assert not calls("threefry", rewritten(bits), jax.random.key(0, impl="rbg"))
    assert not calls("threefry", rewritten(partial(bits, dtype=np.uint8)), key)
    with jax.threefry_partitionable(False):
        assert not calls("threefry", rewritten(bits), key)


def test_a_round_with_dropout_and_augmentation_equals_that_in_plain_jax():
    def loss(variables, key, batch, mask):
        x = batch["x"].reshape(len(mask), -1)
        hidden = (x * jax.random.bernoulli(key, 0.8, x.shape)) @ variables["params"]
        return (hidden**2).mean(1).sum(where=mask)

    data = {"x": normal(0, 11, 8, 8, 3)}
    cohort = fa.Clients.from_indices([range(4), range(4, 11)]).cohort([0, 1])
    algorithm = fa.fedavg(loss, optax.sgd(0.01), batch_size=4, augment=fa.crop_and_flip(padding=2))
    state = algorithm.init(jax.random.key(0), {"params": normal(1, 192, 180)})
    ours = jax.jit(algorithm.step).lower(state, data, cohort)
    assert all(f"fedjax_act_{name}" in ours.as_text() for name in ("product", "threefry", "copy"))
    with kernel_choice("jax"):
        plain, _ = jax.jit(algorithm.step)(state, data, cohort)
    assert_close(ours.compile()(state, data, cohort)[0].variables, plain.variables, 1e-5)


@pytest.mark.skipif(sys.platform != "linux", reason="it counts threads in /proc")
def test_a_product_is_the_same_on_any_number_of_threads():
    program = """
import hashlib
import jax, numpy as np
from fedjax_act.nn.kernels.contraction import Labels, contract

digest = hashlib.sha256()
for count, m, k, n in [(1, 10, 700, 1100), (1, 130, 600, 99), (2, 40, 300, 333)]:
    for of_b, shape in [((0, 2, 3), (count, k, n)), ((0, 3, 2), (count, n, k))]:
        a, b = (np.random.default_rng(0).random(s, np.float32) for s in [(count, m, k), shape])
        result = np.asarray(contract(a, b, labels=Labels((0, 1, 2), of_b, (0, 1, 3))))
        np.testing.assert_allclose(result, a @ b.transpose(np.argsort(of_b)), 1e-5)
        digest.update(result.tobytes())
print(digest.hexdigest())
"""
    assert_same_on_any_threads(program)
