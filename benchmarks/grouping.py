"""Time the default split on a generated corpus, and check it against what was planted.

    python benchmarks/grouping.py --documents 10000

Words follow Zipf's law. Of every 100 documents, 2 are exact copies, 2 near copies, 1 has the sentences of another in a
new order and 2 quote a short one. 20 end in a shared footer, and 5 are short and end in a licence four times as long.
One document has 50 near copies. Most originals name one neighbour's title and link to another, which joins them all.
"""

import argparse
import resource
import sys
import time
from collections import Counter
from collections.abc import Iterator

import numpy as np

from outfold.records import Passage
from outfold.splitting import split_sources

VOCABULARY = 100_000
SENTENCE_WORDS = 16
PASSAGE_SENTENCES = 3
NEIGHBOURHOOD = 200
EDITED = 0.03  # of the words of a near copy

Sentences = list[list[str]]


class Corpus:
    def __init__(self, documents: int, seed: int) -> None:
        self.random = np.random.default_rng(seed)
        self.words = np.array([f"w{rank:x}" for rank in range(VOCABULARY)], object)
        self.zipf = np.cumsum(1 / np.arange(1, VOCABULARY + 1))
        self.documents = documents
        self.origin: dict[str, str] = {}  # a document made from another, to that other

    def draw(self, count: int) -> Sentences:
        ranks = np.searchsorted(self.zipf, self.random.random((count, SENTENCE_WORDS)) * self.zipf[-1])
        return self.words[ranks].tolist()

    def edit(self, text: Sentences) -> Sentences:
        changed = self.random.random((len(text), SENTENCE_WORDS)) < EDITED
        return np.where(changed, self.draw(len(text)), text).tolist()

    def __iter__(self) -> Iterator[Passage]:
        footer, licence = self.draw(2), self.draw(12)
        block: list[Sentences] = []  # the texts of this hundred
        popular: Sentences = []
        for number in range(self.documents):
            place, origin = number % 100, None
            if place < 7:
                text = self.draw(3 if place >= 5 else 12)
                block = [*block[:place], text]
            elif place < 14:
                origin, text = number - 7, block[place - 7]
                if place in (9, 10):
                    text = self.edit(text)
                elif place == 11:
                    text = text[::-1]
                elif place >= 12:
                    text = self.draw(7) + text + self.draw(8)
            elif number == 14:
                text = popular = self.draw(12)
            elif 15 <= number < 65:
                origin, text = 14, self.edit(popular)
            else:
                text = self.draw(3) + licence if place >= 95 else self.draw(12) + footer * (place >= 75)
            if origin is not None:
                self.origin[f"d{number}"] = f"d{origin}"
            yield from self.passages(number, text, linked=origin is None and place > 14)

    def passages(self, number: int, text: Sentences, linked: bool) -> Iterator[Passage]:
        sentences = [" ".join(words) + "." for words in text]
        named, target = (number + self.random.integers(-NEIGHBOURHOOD, NEIGHBOURHOOD, 2)) % self.documents
        if linked:
            sentences.append(f"See topic t{named}.")
        links = (f"d{target}",) if linked else ()
        for start in range(0, len(sentences), PASSAGE_SENTENCES):
            passage = " ".join(sentences[start : start + PASSAGE_SENTENCES])
            yield Passage(f"d{number}", f"Topic t{number}", passage, links=links)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--documents", type=int, default=10_000)
    parser.add_argument("--folds", type=int, default=2)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()

    corpus = Corpus(options.documents, options.seed)
    passages = list(corpus)
    began = time.perf_counter()
    split = split_sources(passages, options.folds, options.seed)
    seconds = time.perf_counter() - began
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)

    head = {source: group[0] for group in split.groups for source in group}
    found = sum(head.get(copy, copy) == head.get(origin, origin) for copy, origin in corpus.origin.items())
    false = sum(len({corpus.origin.get(source, source) for source in group}) - 1 for group in split.groups)
    loads = Counter(split.folds[passage.source] for passage in passages)
    print(f"{options.documents:,} documents, {len(passages):,} passages")
    print(f"{seconds:.1f} s; peak memory {peak:,.0f} MiB, the generated corpus included")
    print(f"Planted pairs found: {found:,} of {len(corpus.origin):,}. False merges: {false:,}")
    print(f"Links that cross: {len(split.crossing):,} of {split.links:,}")
    print(f"Passages in each fold: {', '.join(f'{load:,}' for _, load in sorted(loads.items()))}")


if __name__ == "__main__":
    main()
