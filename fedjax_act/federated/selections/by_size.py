"""Selection in proportion to the clients' samples."""

import jax

from fedjax_act.federated.selection import Request, Selection
from fedjax_act.trees import PyTree


class BySize(Selection):
    """Draws clients without replacement, each with a chance in proportion to its samples."""

    def draw(self, state: PyTree, request: Request) -> jax.Array:
        return request.sample(request.sizes)
