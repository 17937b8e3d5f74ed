"""Sparing Python's garbage collector the search through objects that are all meant to stay."""

import gc
from collections.abc import Generator
from contextlib import contextmanager


@contextmanager
def collection_paused() -> Generator[None]:
    """Collects no garbage inside the block. That makes importing JAX and Flax a fifth faster."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if not gc.get_freeze_count():  # This makes all objects old, without a search.
            gc.freeze()
            gc.unfreeze()
        if was_enabled:
            gc.enable()
