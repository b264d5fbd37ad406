"""Texts as phrases: every run of three words within a sentence. The order of sentences then makes no difference."""

from dataclasses import dataclass
from hashlib import blake2b

import numpy as np
import regex
from scipy.sparse import csr_array

from outfold.splitting.graphs import Array
from outfold.splitting.sources import STOP, Sources
from outfold.text import UNSPACED

PHRASE_WORDS = 3
PHRASE_CHARACTERS = 4  # in scripts without spaces

_UNSPACED = regex.compile(f"[{UNSPACED}]")
_MIX = np.uint64(0x9E3779B97F4A7C15)


@dataclass(frozen=True)
class Phrases:
    sequence: Array  # the phrases of every source in turn, as numbers that do not depend on the order of reading
    starts: Array
    sets: csr_array  # (sources, phrases): whether the source has the phrase

    def in_order(self, source: int) -> Array:
        return self.sequence[self.starts[source] : self.starts[source + 1]]

    def distinct(self, source: int) -> Array:
        """Sorted."""
        return self.sets.indices[self.sets.indptr[source] : self.sets.indptr[source + 1]]


def find_phrases(sources: Sources) -> Phrases:
    digests = b"".join(blake2b(word.encode(), digest_size=8).digest() for word in sources.vocabulary)
    codes = np.frombuffer(digests, "<u8")
    widths = np.array([PHRASE_CHARACTERS if _UNSPACED.match(word) else PHRASE_WORDS for word in sources.vocabulary])
    hashes = np.empty(len(sources.words), np.uint64)
    counts, filled = np.zeros(len(sources.names), np.int64), 0
    for words, owners in sources.blocks():
        found, begins = _hash_phrases(words, codes, widths)
        hashes[filled : filled + len(found)] = found
        filled += len(found)
        counts += np.bincount(owners[begins], minlength=len(counts))

    order = np.argsort(hashes[:filled])
    hashes = hashes[order]
    index = np.int32 if filled < 2**31 else np.int64
    sequence = np.zeros(filled, index)
    sequence[order[1:]] = np.cumsum(hashes[1:] != hashes[:-1], dtype=index)
    del hashes, order
    starts = np.concatenate([[0], np.cumsum(counts)]).astype(index)
    shape = (len(counts), int(sequence.max(initial=0)) + 1)
    sets = csr_array((np.ones(filled, bool), sequence.copy(), starts.copy()), shape=shape)
    sets.sum_duplicates()
    return Phrases(sequence, starts, sets)


def _hash_phrases(words: Array, codes: Array, widths: Array) -> tuple[Array, Array]:
    """A hash of each phrase, and a mask of the words that begin one. A sentence too short for a phrase is one."""
    padded = np.pad(words, (1, PHRASE_CHARACTERS), constant_values=STOP)
    width = widths[words]
    hashes, whole = codes[words], words != STOP
    opens_sentence = whole & (padded[: len(words)] == STOP)
    for offset in range(1, PHRASE_CHARACTERS):
        following, wanted = padded[1 + offset :][: len(words)], offset < width
        whole &= (following != STOP) | ~wanted
        hashes = np.where(whole & wanted, hashes * _MIX + codes[following], hashes)
    begins = whole | opens_sentence
    return hashes[begins], begins
