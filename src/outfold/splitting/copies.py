"""Find the sources that are copies of each other, or contained in each other.

Text that many sources share is either boilerplate or a much-copied document, and counting cannot tell which. What
tells them apart is that a source with boilerplate has a stretch of text of its own, and a copy has only scattered
edits. So copies are collapsed first, and phrases are counted again:

1. Sources with the same set of phrases become one.
2. Sources that share widespread phrases, and differ only in scattered edits, become one.
3. What is still widespread is boilerplate, and is dropped. Every pair that shares any other phrase is compared.

A phrase in step 3 has few holders, so the work is linear, and the overlaps are exact where MinHash would estimate.
"""

from collections import defaultdict
from collections.abc import Iterator
from hashlib import blake2b
from itertools import chain, pairwise, product

import numpy as np
from scipy.cluster.hierarchy import DisjointSet
from scipy.sparse import csr_array

from outfold.splitting.graphs import Array, pairs_of
from outfold.splitting.phrases import Phrases, find_phrases
from outfold.splitting.sources import Sources

# Lengths are in phrases.
SHORTEST_COPY = 3
SHORTEST_CONTAINED = 20  # a shorter text is found in unrelated documents, and would chain them together
CONTAINED_SHARE = 0.6  # of the smaller source
SHORT_COPY_SHARE = 0.8  # of the larger, where the smaller is too short to be called contained
EDITED_SHARE = 0.7  # of the larger, in step 2
FEW_HOLDERS = (3, 8)  # a phrase is widespread if more than half of the texts have it, within these bounds
OWN_STRETCH_SHARE, OWN_STRETCH = 0.04, (5, 12)  # a stretch of this share of a source, within these bounds, is its own
LONGEST_EDIT = 16
ANCHORS = 8
BLOCK_SOURCES = 2000


def find_copies(sources: Sources) -> Array:
    """Pairs of sources, enough to connect all that belong together."""
    phrases = find_phrases(sources)
    same, texts = _identical(phrases)
    few = int(np.clip(len(texts) // 2, *FEW_HOLDERS))
    edited, texts = _edited(phrases, texts, few)
    return np.concatenate([same, edited, *_overlapping(phrases.sets[texts], texts, few)])


def _identical(phrases: Phrases) -> tuple[Array, Array]:
    """The pairs, and one source for each distinct text that is long enough to compare."""
    first: dict[bytes, int] = {}
    pairs = pairs_of(
        (first.setdefault(blake2b(phrases.distinct(source).tobytes(), digest_size=16).digest(), source), source)
        for source in np.flatnonzero(np.diff(phrases.sets.indptr) >= SHORTEST_COPY).tolist()
    )
    return pairs, np.array(list(first.values()), np.int64)


def _holders(sets: csr_array) -> Array:
    """How many of these texts have each phrase."""
    holders = np.zeros(sets.shape[1], np.int32)
    np.add.at(holders, sets.indices, np.int32(1))
    return holders


def _edited(phrases: Phrases, texts: Array, few: int) -> tuple[Array, Array]:
    """The pairs, and the texts that remain when each family of copies is reduced to its least edited member."""
    holders = _holders(phrases.sets[texts])
    is_widespread = holders > few
    candidates, unedited = defaultdict(list), {}
    for source in texts.tolist():
        distinct = phrases.distinct(source)
        widespread = distinct[is_widespread[distinct]]
        if len(widespread) and _only_edits(holders[phrases.in_order(source)] == 1, rewritten=True):
            unedited[source] = (len(widespread) / len(distinct), source)
            # Its least widespread phrases are those that set its family apart from others with the same boilerplate.
            for anchor in widespread[np.argsort(holders[widespread], kind="stable")[:ANCHORS]].tolist():
                candidates[anchor].append((len(distinct), source))

    families, tried = DisjointSet(texts.tolist()), set()
    for _, holding in sorted(candidates.items()):
        by_length = [source for _, source in sorted(holding)]
        best = max(by_length, key=unedited.__getitem__)
        # Not every pair: each with the least edited, and with the next in length in case that is of another family.
        for pair in chain(product([best], by_length), pairwise(by_length)):
            if pair not in tried and not families.connected(*pair):
                tried.add(pair)
                if _differ_by_edits(phrases, pair, is_widespread):
                    families.merge(*pair)

    kept = [(max(family, key=lambda source: unedited.get(source, ())), family) for family in families.subsets()]
    pairs = pairs_of((head, source) for head, family in kept for source in family)
    return pairs, np.array(sorted(head for head, _ in kept), np.int64)


def _differ_by_edits(phrases: Phrases, pair: tuple[int, int], is_widespread: Array) -> bool:
    masks, lost = [], 0
    for source, other in (pair, pair[::-1]):
        own, others = phrases.in_order(source), phrases.distinct(other)
        masks.append(others.take(np.searchsorted(others, own), mode="clip") != own)
        lost = max(lost, int(np.count_nonzero(is_widespread[own[masks[-1]]])))
    # An edit takes the place of widespread phrases, where a source's own text is only added to them.
    changed = [int(np.count_nonzero(mask)) for mask in masks]
    rewritten = 2 * min(lost, *changed) >= max(changed)
    return all(_only_edits(mask, rewritten) for mask in masks)


def _only_edits(differs: Array, rewritten: bool) -> bool:
    """Whether the phrases of a text that differ are few and scattered, given a mask of them in order."""
    size, total = len(differs), int(np.count_nonzero(differs))
    if (size - total) / size < (EDITED_SHARE if size >= SHORTEST_CONTAINED else SHORT_COPY_SHARE):
        return False
    own = min(max(OWN_STRETCH_SHARE * size, OWN_STRETCH[0]), OWN_STRETCH[1])
    # Among many edits, a few fall side by side and look like a stretch.
    stretch = LONGEST_EDIT if rewritten else round(max(own, min(total / 3, LONGEST_EDIT)))
    return b"\1" * stretch not in differs.tobytes()


def _overlapping(sets: csr_array, texts: Array, few: int) -> Iterator[Array]:
    """The pairs that share enough phrases that are not widespread. `sets` has a row for each text, and is used up."""
    holders = _holders(sets)
    sets.data = (holders <= few)[sets.indices]
    sets.eliminate_zeros()
    sizes = np.diff(sets.indptr)
    sets.data = (holders > 1)[sets.indices]
    sets.eliminate_zeros()
    sets = sets.astype(np.int32)
    by_phrase = sets.T.tocsr()
    for start in range(0, len(texts), BLOCK_SOURCES):
        shared = (sets[start : start + BLOCK_SOURCES] @ by_phrase).tocoo()
        first, second = shared.row + start, shared.col
        smaller, larger = np.minimum(sizes[first], sizes[second]), np.maximum(sizes[first], sizes[second])
        contained = (smaller >= SHORTEST_CONTAINED) & (shared.data / smaller >= CONTAINED_SHARE)
        copied = (smaller >= SHORTEST_COPY) & (shared.data / larger >= SHORT_COPY_SHARE)
        found = (first < second) & (contained | copied)
        yield np.column_stack([texts[first[found]], texts[second[found]]])
