"""Batches that depend on their number alone, so that a resumed run draws the same ones."""

from collections.abc import Sequence
from itertools import count, islice
from random import Random

from outfold.seeds import derive_seed


def batch_of[Item](items: Sequence[Item], size: int, step: int, seed: int) -> list[Item]:
    """Batch number `step` of an endless series of shuffled passes over the items."""
    first, offset = divmod(step * size, len(items))
    passes = (Random(derive_seed(seed, visit)).sample(items, len(items)) for visit in count(first))
    return list(islice((item for shuffled in passes for item in shuffled), offset, offset + size))
