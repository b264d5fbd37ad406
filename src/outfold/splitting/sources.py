"""One pass over the passages, which keeps what splitting needs: the words on disk, and the rest in memory."""

import re
import unicodedata
from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import groupby, pairwise

import numpy as np
import regex

from outfold.records import Passage
from outfold.splitting.graphs import Array
from outfold.splitting.spill import Spill
from outfold.text import UNSPACED

STOP = 0  # stands among the words for the end of a sentence or line
BLOCK_WORDS = 500_000

_STOPS = regex.compile(r"[\p{Sentence_Terminal}\n]+")
_TOKEN = regex.compile(rf"[[\p{{L}}\p{{N}}\p{{M}}]--[{UNSPACED}]]+|[{UNSPACED}]|{_STOPS.pattern}", regex.V1)
_ASCII_TOKEN = re.compile(r"[a-z0-9]+|[.!?\n]+")  # the same tokens, found faster


@dataclass(frozen=True)
class Sources:
    """A source is known by its place in `names`, which is sorted."""

    names: list[str]
    passages: Array  # how many each source has
    words: Spill  # the text of every source in turn, as places in `vocabulary`; each text ends in STOP
    starts: Array  # source i has words[starts[i] : starts[i + 1]]
    vocabulary: list[str]
    titles: dict[tuple[int, ...], list[int]]  # the words of a title, to the sources that have it
    written_titles: dict[str, list[int]]  # empty if there are no links to look up in it
    keys: dict[int, set[str]]
    links: dict[int, set[str]]

    def blocks(self) -> Iterator[tuple[Array, Array]]:
        """Some whole sources at a time, so that working arrays stay small: their words, and the source of each."""
        for first, end in _block_bounds(self.starts):
            owners = np.repeat(np.arange(first, end), np.diff(self.starts[first : end + 1]))
            yield self.words.read(self.starts[first], self.starts[end]), owners


def _block_bounds(starts: Array) -> Iterator[tuple[int, int]]:
    firsts = np.unique(np.searchsorted(starts, np.arange(0, starts[-1], BLOCK_WORDS), "right") - 1)
    return pairwise([*firsts.tolist(), len(starts) - 1])


class _Vocabulary(dict[str, int]):
    def __init__(self) -> None:
        self.words = ["."]

    def __missing__(self, token: str) -> int:
        self[token] = STOP if _STOPS.match(token) else len(self.words)
        if self[token] != STOP:
            self.words.append(token)
        return self[token]

    def encode(self, text: str) -> Iterator[int]:
        """In a script without spaces, each character is a word."""
        folded = unicodedata.normalize("NFKC", text).casefold()
        return map(self.__getitem__, (_ASCII_TOKEN if folded.isascii() else _TOKEN).findall(folded))


def read_sources(passages: Iterable[Passage]) -> Sources:
    """The passages of a source are joined again, so where they were cut does not matter."""
    vocabulary = _Vocabulary()
    as_read, waiting = Spill(np.intc), array("i")
    # A run is some passages of one source in a row. Most sources are one run.
    run_names, run_ends, run_passages = [], array("q", [0]), array("q")
    titled: set[tuple[str, str]] = set()
    keys: dict[str, set[str]] = defaultdict(set)
    links: dict[str, set[str]] = defaultdict(set)
    for name, run in groupby(passages, lambda passage: passage.source):
        run_names.append(name)
        run_passages.append(0)
        for passage in run:
            waiting.extend(vocabulary.encode(passage.text))
            run_passages[-1] += 1
            titled.add((name, passage.title))
            if passage.keys:
                keys[name].update(passage.keys)
            if passage.links:
                links[name].update(passage.links)
        run_ends.append(as_read.size + len(waiting))
        if len(waiting) >= BLOCK_WORDS:
            as_read.append(np.array(waiting))
            del waiting[:]
    as_read.append(np.array(waiting))

    names = sorted(set(run_names))
    place = {name: number for number, name in enumerate(names)}
    owners = np.array([place[name] for name in run_names], np.int64)
    words, starts = _by_source(as_read, np.array(run_ends), owners)
    titles, written = defaultdict(list), defaultdict(list)
    for name, title in sorted(titled):
        titles[tuple(vocabulary.encode(title.strip(" .!?。！？")))].append(place[name])
        if links:
            written[plain_title(title)].append(place[name])
    return Sources(
        names=names,
        passages=np.bincount(owners, run_passages).astype(np.int64),
        words=words,
        starts=starts,
        vocabulary=vocabulary.words,
        titles=dict(titles),
        written_titles=dict(written),
        keys={place[name]: found for name, found in keys.items()},
        links={place[name]: found for name, found in links.items()},
    )


def _by_source(as_read: Spill, bounds: Array, owners: Array) -> tuple[Spill, Array]:
    """The words in the order of their sources, and where each source starts. Run i is bounds[i] to bounds[i + 1]."""
    starts = np.append(0, np.cumsum(np.bincount(owners, np.diff(bounds)).astype(np.int64) + 1))
    order = np.argsort(owners, kind="stable")
    first_runs = np.append(0, np.cumsum(np.bincount(owners)))
    words = Spill(np.intc)
    for first, end in _block_bounds(starts):
        runs = order[first_runs[first] : first_runs[end]]
        block = np.concatenate(list(map(as_read.read, bounds[runs].tolist(), bounds[runs + 1].tolist(), strict=True)))
        ends = starts[first + 1 : end + 1] - starts[first] - np.arange(1, end - first + 1)  # without the stops
        words.append(np.insert(block, ends, STOP))
    return words, starts


def plain_title(title: str) -> str:
    return " ".join(title.replace("_", " ").casefold().split())
