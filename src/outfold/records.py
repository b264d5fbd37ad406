"""The records that travel between stages."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Passage:
    """A chunk of a document. `source` names the whole document."""

    source: str
    title: str
    text: str


@dataclass(frozen=True, slots=True)
class Hit:
    passage: Passage
    score: float


@dataclass(frozen=True, slots=True)
class Question:
    """A question with its accepted answers. Where known: the document it was written from, and what its writer read."""

    text: str
    answers: tuple[str, ...]
    source: str | None = None
    evidence: tuple[Passage, ...] = ()
    hops: int | None = None
