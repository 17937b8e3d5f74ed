"""An LSTM's steps through time, with the gradient of its weights taken once for all of them.

Autodiff would add to that gradient at each step, which reads and writes all of it for a few rows.
"""

import jax
import jax.numpy as jnp

_Pair = tuple[jax.Array, jax.Array]


@jax.custom_vjp
def lstm_states(from_inputs: jax.Array, kernel: jax.Array) -> jax.Array:
    """Returns the hidden states, [steps, samples, width], which start at 0.

    Args:
        from_inputs: What each step's input adds to the gates, [steps, samples, 4 * width]. As in
            PyTorch, they are the input, forget, cell and output gates.
        kernel: The weights from a hidden state to the next step's gates, [width, 4 * width].
    """
    return _forward(from_inputs, kernel)[0]


def _cell(gates: jax.Array, cell: jax.Array) -> _Pair:
    """Returns the next hidden state and cell."""
    admit, keep, candidate, show = jnp.split(gates, 4, axis=-1)
    cell = jax.nn.sigmoid(keep) * cell + jax.nn.sigmoid(admit) * jnp.tanh(candidate)
    return jax.nn.sigmoid(show) * jnp.tanh(cell), cell


def _forward(from_inputs: jax.Array, kernel: jax.Array) -> tuple[jax.Array, tuple[jax.Array, ...]]:
    def step(before: _Pair, from_input: jax.Array) -> tuple[_Pair, tuple[jax.Array, ...]]:
        hidden, cell = before
        gates = from_input + hidden @ kernel
        after = _cell(gates, cell)
        return after, (after[0], gates, cell)

    zeros = jnp.zeros_like(from_inputs[0, :, : len(kernel)])
    _, (hidden, gates, cells) = jax.lax.scan(step, (zeros, zeros), from_inputs)
    return hidden, (kernel, hidden, gates, cells)


def _backward(saved: tuple[jax.Array, ...], of_hidden: jax.Array) -> _Pair:
    kernel, hidden, gates, cells = saved
    transposed = jax.lax.optimization_barrier(kernel.T)

    def step(of_later: _Pair, now: tuple[jax.Array, ...]) -> tuple[_Pair, jax.Array]:
        gates, cell, of_output = now
        _, pull_back = jax.vjp(_cell, gates, cell)
        of_gates, of_cell = pull_back((of_later[0] + of_output, of_later[1]))
        return (of_gates @ transposed, of_cell), of_gates

    zeros = jnp.zeros_like(hidden[0])
    _, of_gates = jax.lax.scan(step, (zeros, zeros), (gates, cells, of_hidden), reverse=True)
    return of_gates, jnp.einsum("tbh,tbg->hg", hidden[:-1], of_gates[1:])


lstm_states.defvjp(_forward, _backward)
