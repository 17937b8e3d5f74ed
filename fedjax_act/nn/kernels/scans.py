"""Takes out of a scan the products that no later step waits for.

A recurrent layer multiplies each step's input by a matrix, and its gradient adds a product to a
matrix in each step. Either passes over the whole matrix for a few rows. One product for the whole
sequence passes over it once, but the rows of all steps must then be stored. So a product moves only
if its matrix is larger than one step's rows.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from jax import lax

from fedjax_act.nn.kernels.products import ADDITIONS, PRODUCT, count_uses
from fedjax_act.nn.kernels.programs import producers, pruned
from fedjax_act.tracing import Operation, Program, Value

# Gets a program and the arrays of its inputs, and returns those of its outputs.
Evaluate: TypeAlias = Callable[[Program, Sequence[Any]], list[Any]]

# The sum of these over all steps is the same operation on the sums of their inputs.
_LINEAR = (*ADDITIONS, "concatenate", "neg", "reshape", "slice", "split", "squeeze", "transpose")


def run_scan(scan: Operation, body: Program, arrays: list[Any], evaluate: Evaluate) -> list[Any]:
    """Returns the results of a scan with this body, in which `with_products` has been at work."""
    loop = _Loop(body, *_count_constants_and_carries(scan), scan.params["length"])
    loop.hoist_products()
    loop.sink_outputs()
    loop.sink_sums()

    known = dict(zip(body.inputs, arrays, strict=True))

    def compute(operations: list[Operation], wanted: list[Value]) -> list[Any]:
        return evaluate(Program(list(known), operations, wanted), list(known.values()))

    known |= zip(loop.scanned, compute(loop.before, loop.scanned), strict=True)
    inputs = [*loop.constants, *loop.carries, *loop.scanned]
    outputs = [*loop.carries.values(), *loop.stacks]
    inner = pruned(Program(inputs, loop.operations, outputs))

    def step(carried: list[Any], scanned: list[Any]) -> tuple[list[Any], list[Any]]:
        results = evaluate(inner, [*(known[value] for value in loop.constants), *carried, *scanned])
        return results[: len(carried)], results[len(carried) :]

    last, stacks = lax.scan(
        step,
        [known[value] for value in loop.carries],
        [known[value] for value in loop.scanned],
        **{name: scan.params[name] for name in ("length", "reverse", "unroll")},
    )
    known |= zip([*loop.carries, *loop.stacks.values()], [*last, *stacks], strict=True)
    return compute(loop.after, [*loop.last_carries, *loop.results])


def _count_constants_and_carries(scan: Operation) -> tuple[int, int]:
    if "ft_in" in scan.params:  # since jax 0.11
        constants, carries, _ = scan.params["ft_in"].unpack()
        return len(constants), len(carries)
    return scan.params["num_consts"], scan.params["num_carry"]


class _Loop:
    """A scan in three parts: `before`, the `operations` of each step, and `after`.

    Outside the steps, a scanned value stands for its whole sequence. A carry stands for its first
    value before the steps, and for its last after them, unless it has been taken out.

    Attributes:
        carries: Maps each carry's value at the start of a step to that at the end.
        stacks: Maps each value that is kept from every step to its whole sequence.
        last_carries: What gives the scan's carries in the end.
        results: What gives its stacked outputs.
    """

    def __init__(self, body: Program, constants: int, carries: int, length: int) -> None:
        self.length = length
        self.constants = body.inputs[:constants]
        self.last_carries = body.inputs[constants : constants + carries]
        self.scanned = body.inputs[constants + carries :]
        self.carries = dict(zip(self.last_carries, body.outputs[:carries], strict=True))
        self.outputs = body.outputs[carries:]
        self.operations = body.operations
        self.made_by, self.uses = producers(body.operations), count_uses(body)
        self.stacks: dict[Value, Value] = {}
        self.sums: dict[Value, Value] = {}
        self.before: list[Operation] = []
        self.after: list[Operation] = []
        self.results: list[Value] = []

    def hoist_products(self) -> None:
        """Multiplies the whole of a scanned input by a constant matrix, before the steps."""
        kept = []
        for operation in self.operations:
            if self._meets_constant_matrix(operation) and set(operation.inputs) & set(self.scanned):
                self.before.append(self._over_steps(operation, operation.outputs[0], summed=False))
                self.scanned.append(operation.outputs[0])
            else:
                kept.append(operation)
        self.operations = kept

    def sink_outputs(self) -> None:
        """Computes after the steps each product that is only an output, as an input's gradient."""
        for output in self.outputs:
            source = self.made_by.get(output)
            if source and self._meets_constant_matrix(source) and self.uses[output] == 1:
                result = self._sequence_like(output)
                self.after.append(self._over_steps(source, result, summed=False))
                self.results.append(result)
            else:
                self.results.append(self._sequence_of(output))

    def sink_sums(self) -> None:
        """Computes after the steps each carry that only sums products, as a weight's gradient."""
        for first, last in list(self.carries.items()):
            terms = self._terms_added(first, last)
            if terms and all(term.shape == last.shape and self._can_sum(term) for term in terms):
                del self.carries[first]
                total = first
                for term in terms:
                    inputs, total = [total, self._sum_of(term)], Value(last.shape, last.dtype)
                    self.after.append(self.made_by[last]._replace(inputs=inputs, outputs=[total]))
                self.last_carries[self.last_carries.index(first)] = total

    def _terms_added(self, first: Value, last: Value) -> list[Value] | None:
        """Returns what a step adds to a carry, or None if it does anything else with it."""
        if self.uses[last] != 1:
            return None
        if last is first:
            return []
        source = self.made_by.get(last)
        if source is None or source.name not in ADDITIONS:
            return None
        for total, term in (source.inputs, source.inputs[::-1]):
            if (terms := self._terms_added(first, total)) is not None:
                return [*terms, term]
        return None

    def _can_sum(self, value: Value) -> bool:
        source = self.made_by.get(value)
        if source is None:
            return False
        if source.name == PRODUCT:
            varies = not set(source.inputs) & set(self.constants)
            return varies and _size(value) >= sum(map(_size, source.inputs))
        return source.name in _LINEAR and all(map(self._can_sum, source.inputs))

    def _sum_of(self, value: Value) -> Value:
        """Returns the value's sum over all steps, after adding what computes it to `after`."""
        if value not in self.sums:
            source = self.made_by[value]
            totals = [Value(each.shape, each.dtype) for each in source.outputs]
            if source.name == PRODUCT:
                self.after.append(self._over_steps(source, totals[0], summed=True))
            else:
                inputs = list(map(self._sum_of, source.inputs))
                self.after.append(source._replace(inputs=inputs, outputs=totals))
            self.sums |= zip(source.outputs, totals, strict=True)
        return self.sums[value]

    def _meets_constant_matrix(self, operation: Operation) -> bool:
        matrices = [value for value in operation.inputs if value in self.constants]
        if operation.name != PRODUCT or len(matrices) != 1:
            return False
        rows = [value for value in (*operation.inputs, *operation.outputs) if value not in matrices]
        return _size(matrices[0]) >= sum(map(_size, rows))

    def _over_steps(self, product: Operation, result: Value, *, summed: bool) -> Operation:
        """Returns one product for all steps, which stacks their results or else adds them up."""
        a, b = (value not in self.constants for value in product.inputs)
        labels = product.params["labels"].with_axis(a=a, b=b, out=not summed)
        inputs = [x if x in self.constants else self._sequence_of(x) for x in product.inputs]
        return Operation(PRODUCT, product.params | {"labels": labels}, inputs, [result])

    def _sequence_of(self, value: Value) -> Value:
        if value in self.scanned:
            return value
        return self.stacks.setdefault(value, self._sequence_like(value))

    def _sequence_like(self, value: Value) -> Value:
        return Value((self.length, *value.shape), value.dtype)


def _size(value: Value) -> int:
    return math.prod(value.shape)
