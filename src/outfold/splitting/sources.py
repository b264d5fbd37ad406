"""One pass over the passages, which keeps of each source only what splitting needs: four bytes a word."""

import re
import unicodedata
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import regex

from outfold.records import Passage
from outfold.splitting.graphs import Array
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
    words: Array  # the text of every source in turn, as places in `vocabulary`; each text ends in STOP
    starts: Array  # source i has words[starts[i] : starts[i + 1]]
    vocabulary: list[str]
    titles: dict[tuple[int, ...], list[int]]  # the words of a title, to the sources that have it
    written_titles: dict[str, list[int]]
    keys: dict[int, set[str]]
    links: dict[int, set[str]]

    def blocks(self) -> Iterator[tuple[Array, Array]]:
        """Some whole sources at a time, so that working arrays stay small: their words, and the source of each."""
        firsts = np.unique(np.searchsorted(self.starts, np.arange(0, len(self.words), BLOCK_WORDS), "right") - 1)
        for first, end in pairwise([*firsts.tolist(), len(self.names)]):
            owners = np.repeat(np.arange(first, end), np.diff(self.starts[first : end + 1]))
            yield self.words[self.starts[first] : self.starts[end]], owners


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
    texts: dict[str, array[int]] = defaultdict(lambda: array("i"))
    counts: Counter[str] = Counter()
    titled: set[tuple[str, str]] = set()
    keys: dict[str, set[str]] = defaultdict(set)
    links: dict[str, set[str]] = defaultdict(set)
    for passage in passages:
        texts[passage.source].extend(vocabulary.encode(passage.text))
        counts[passage.source] += 1
        titled.add((passage.source, passage.title))
        if passage.keys:
            keys[passage.source].update(passage.keys)
        if passage.links:
            links[passage.source].update(passage.links)

    names = sorted(texts)
    place = {name: number for number, name in enumerate(names)}
    words, starts = array("i"), [0]
    for name in names:
        words.extend(texts.pop(name))
        words.append(STOP)
        starts.append(len(words))
    titles, written = defaultdict(list), defaultdict(list)
    for name, title in sorted(titled):
        titles[tuple(vocabulary.encode(title.strip(" .!?。！？")))].append(place[name])
        written[plain_title(title)].append(place[name])
    return Sources(
        names=names,
        passages=np.array([counts[name] for name in names]),
        words=np.frombuffer(words, np.intc),
        starts=np.array(starts),
        vocabulary=vocabulary.words,
        titles=dict(titles),
        written_titles=dict(written),
        keys={place[name]: found for name, found in keys.items()},
        links={place[name]: found for name, found in links.items()},
    )


def plain_title(title: str) -> str:
    return " ".join(title.replace("_", " ").casefold().split())
