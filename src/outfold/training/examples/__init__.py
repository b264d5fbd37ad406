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
    questions: list[Question]  # the evidence of each is the sentence that answers it
    chains: list[Chain]


@contextmanager
def bundled_examples() -> Iterator[Examples]:
    data = json.loads((files("outfold.training") / "examples.json").read_bytes())
    passages, questions, chains = [], [], []
    for document in data["documents"]:
        for entry in document["passages"]:
            passages.append(passage := Passage(document["title"], document["title"], entry["text"]))
            for question, answer in entry["questions"]:
                questions.append(
                    Question(question, (answer,), passage.source, (_sentence([passage], answer, question),))
                )
    for entry in data["chains"]:
        start = [passage for passage in passages if passage.source == entry["start"]]
        seed = _sentence(start, entry["bridge"], entry["question"])
        chains.append(Chain(Question(entry["question"], (entry["answer"],)), seed, entry["bridge"]))
    with TemporaryDirectory(prefix="outfold-") as folder:
        yield Examples(Index.build(passages, Path(folder) / "index"), questions, chains)


def _sentence(passages: list[Passage], phrase: str, question: str) -> Passage:
    """The sentence that holds `phrase`; of several, the one most like the question."""
    found = (Passage(passage.source, passage.title, text) for passage in passages for text in sentences(passage.text))
    return max(found, key=lambda part: (contains(part.text, phrase), len(set(words(part.text)) & set(words(question)))))
