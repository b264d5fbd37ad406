"""The text that proposals start from. A draw depends on its number alone, and the corpus is never loaded whole."""

from collections.abc import Mapping
from itertools import count, islice
from math import gcd
from random import Random

from outfold.agents.episode import Propose
from outfold.config import Config
from outfold.records import Passage
from outfold.retrieval import Index
from outfold.seeds import derive_seed
from outfold.text import sentences, word_count

SEED_WORDS = 8  # a shorter sentence is joined to its neighbour
PROBE_SHARE = 8  # the probe takes a seed from one passage in this many, at most


class Seeding:
    """A stream visits every passage once before it repeats one, and then moves on to that passage's next sentences."""

    def __init__(self, index: Index, config: Config, folds: Mapping[str, int]) -> None:
        self.index, self.settings, self.seed, self.folds = index, config.proposer, config.seed, folds
        # The default method keeps all of a question's evidence in one fold, so that exclusion covers all of it.
        confined = range(config.folds.count) if config.method == "default" else ()
        self._within = {fold: frozenset(source for source in folds if folds[source] == fold) for fold in confined}
        size = min(config.probe_questions, len(index) // PROBE_SHARE)
        self.probe = [self._task("probe", number) for number in range(size)]
        self._held_out = {task.seed for task in self.probe}

    def draw(self, stream: str, start: int, size: int) -> tuple[list[Propose], int]:
        """`size` tasks from draw `start` onwards, none from a seed of the probe, and where the stream then stands."""
        tasks = ((number, self._task(stream, number)) for number in count(start))
        drawn = list(islice(((number, task) for number, task in tasks if task.seed not in self._held_out), size))
        return [task for _, task in drawn], drawn[-1][0] + 1

    def _task(self, stream: str, number: int) -> Propose:
        visit, place = divmod(number, len(self.index))
        position = _shuffled(place, len(self.index), Random(derive_seed(self.seed, stream, "order", visit)))
        passage = self.index[position]
        parts = _parts(passage.text, self.settings.source_sentences)
        text = parts[(derive_seed(self.seed, stream, "part", position) + visit) % len(parts)]
        (hops,) = Random(derive_seed(self.seed, stream, "hops", number)).choices(
            (1, 2, 3, 4), self.settings.hop_weights
        )
        return Propose(Passage(passage.source, passage.title, text), hops, self._within.get(self.folds[passage.source]))


def _shuffled(place: int, size: int, random: Random) -> int:
    """A permutation of range(size) that needs no table. A stride near the golden section keeps neighbours apart."""
    stride = next(step for step in count(int(size * random.uniform(0.6, 0.64))) if gcd(step, size) == 1)
    return (random.randrange(size) + place * stride) % size


def _parts(text: str, size: int) -> list[str]:
    """Runs of `size` sentences, as they stand in `text`."""
    starts, start, held = [0], 0, 0
    for sentence in sentences(text):
        start = text.index(sentence, start)
        if held >= size and min(word_count(text[starts[-1] : start]), word_count(text[start:])) >= SEED_WORDS:
            starts.append(start)
            held = 0
        start, held = start + len(sentence), held + 1
    return [text[first:last].strip() for first, last in zip(starts, [*starts[1:], len(text)], strict=True)]
