"""Pause the garbage collector. `scripts/benchmark.py --parts process` measures the gain."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def pause_garbage_collection(freeze: bool = True) -> Iterator[None]:
    """During a large import, the collector would otherwise scan the new objects repeatedly.

    `freeze` exempts all current objects from later collections, so it is only for our own process.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if freeze:
            gc.freeze()
        if was_enabled:
            gc.enable()
