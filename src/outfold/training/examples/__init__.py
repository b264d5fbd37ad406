"""The bundled worked examples: made-up documents with model-labelled questions. No run seeds a question from them."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from tempfile import TemporaryDirectory

from outfold.answers import contains, words
from outfold.records import Passage, Question
from outfold.retrieval import Index
from outfold.text import sentences


@dataclass(frozen=True, slots=True)
class Chain:
    """A two-hop question. Its `seed` names `bridge`, the title of the document that holds the answer."""

    question: Question
    seed: Passage
    bridge: str


@dataclass(frozen=True, slots=True)
class Examples:
    index: Index
    by_passage: dict[Passage, list[Question]]  # the evidence of a question is the sentence that answers it
    chains: list[Chain]


@contextmanager
def bundled_examples() -> Iterator[Examples]:
    folder, by_passage, chains = files(__name__), {}, []
    for name in sorted(file.name for file in folder.iterdir() if file.name.endswith(".jsonl")):
        for row in map(json.loads, (folder / name).read_bytes().splitlines()):
            passage = Passage(row["title"], row["title"], row["text"])
            by_passage[passage] = [
                Question(question, (answer,), passage.source, (_sentence([passage], answer, question),))
                for question, answer in row["questions"]
            ]
    for entry in json.loads((folder / "chains.json").read_bytes()):
        start = [passage for passage in by_passage if passage.source == entry["start"]]
        seed = _sentence(start, entry["bridge"], entry["question"])
        chains.append(Chain(Question(entry["question"], (entry["answer"],)), seed, entry["bridge"]))
    with TemporaryDirectory(prefix="outfold-") as scratch:
        yield Examples(Index.build(by_passage, Path(scratch) / "index"), by_passage, chains)


def _sentence(passages: list[Passage], phrase: str, question: str) -> Passage:
    """The sentence that holds `phrase`; of several, the one most like the question."""
    found = (Passage(passage.source, passage.title, text) for passage in passages for text in sentences(passage.text))
    return max(found, key=lambda part: (contains(part.text, phrase), len(set(words(part.text)) & set(words(question)))))
