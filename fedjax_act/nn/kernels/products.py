"""Finds the matrix products of a traced program, with the transposes around them."""

from collections import Counter

import numpy as np
from jax import lax

from fedjax_act.nn.kernels.contraction import Labels
from fedjax_act.nn.kernels.programs import producers, pruned
from fedjax_act.tracing import Operation, Program, Value

# The name of an operation whose parameters are those of `contract`.
PRODUCT = "product"
ADDITIONS = ("add", "add_any")


def with_products(program: Program) -> Program:
    """Returns the program with a `PRODUCT` in the place of each float32 `dot_general`."""
    program = pruned(program)
    uses = count_uses(program)
    made_by = producers(program.operations)
    operations = []
    for operation in program.operations:
        if operation.name == "dot_general" and _is_plain(operation):
            operation = _product_of(operation, made_by)
        elif operation.name == "transpose" and uses[operation.inputs[0]] == 1:
            source = made_by.get(operation.inputs[0])
            if source is not None and source.name == PRODUCT:
                operation = _with_transposed_result(source, operation)
        made_by |= dict.fromkeys(operation.outputs, operation)
        operations.append(operation)
    last = _last_terms(program)
    for place, operation in enumerate(operations):
        if operation.name == PRODUCT and operation.outputs[0] in last:
            operations[place] = operation._replace(params=operation.params | {"is_last": True})
    return pruned(program._replace(operations=operations))


def count_uses(program: Program) -> Counter[Value]:
    """Returns how often each value is an operation's input or the program's output."""
    inputs = (value for operation in program.operations for value in operation.inputs)
    return Counter([*inputs, *program.outputs])


def _last_terms(program: Program) -> set[Value]:
    """Returns the outputs, and the terms of those that are sums, as where a loss has a penalty."""
    outputs = set(program.outputs)
    sums = (each for each in program.operations if each.name in ADDITIONS)
    return outputs.union(*(each.inputs for each in sums if each.outputs[0] in outputs))


def _is_plain(dot: Operation) -> bool:
    return (
        all(value.dtype == np.float32 for value in (*dot.inputs, *dot.outputs))
        and not isinstance(dot.params["precision"], lax.DotAlgorithm | lax.DotAlgorithmPreset)
        and dot.params["out_sharding"] is None
    )


def _product_of(dot: Operation, made_by: dict[Value, Operation]) -> Operation:
    a, b = dot.inputs
    (a_summed, b_summed), (a_batch, b_batch) = dot.params["dimension_numbers"]
    shared = dict(zip((*b_summed, *b_batch), map(int, (*a_summed, *a_batch)), strict=True))
    of_a = tuple(range(len(a.shape)))
    of_b = tuple(shared.get(axis, len(of_a) + axis) for axis in range(len(b.shape)))
    free = (label for label in (*of_a, *of_b) if label not in shared.values())
    of_result = (*map(int, a_batch), *free)
    a, of_a = _before_transposes(a, of_a, made_by)
    b, of_b = _before_transposes(b, of_b, made_by)
    params = {"labels": Labels(of_a, of_b, of_result), "precision": dot.params["precision"]}
    return Operation(PRODUCT, params, [a, b], dot.outputs)


def _before_transposes(
    value: Value, labels: tuple[int, ...], made_by: dict[Value, Operation]
) -> tuple[Value, tuple[int, ...]]:
    while (source := made_by.get(value)) is not None and source.name == "transpose":
        value = source.inputs[0]
        labels = tuple(labels[axis] for axis in np.argsort(source.params["permutation"]))
    return value, labels


def _with_transposed_result(product: Operation, transpose: Operation) -> Operation:
    labels = product.params["labels"]
    turned = labels._replace(out=tuple(labels.out[n] for n in transpose.params["permutation"]))
    return product._replace(params=product.params | {"labels": turned}, outputs=transpose.outputs)
