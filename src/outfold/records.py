"""The records that travel between stages."""

from dataclasses import dataclass, field


@dataclass(frozen=True, slots=True)
class Passage:
    """A chunk of a document. `source` names the whole document."""

    source: str
    title: str
    text: str
    # Only splitting reads these. They hold for the whole source, whichever of its passages carries them.
    keys: tuple[str, ...] = field(default=(), compare=False, repr=False)  # sources that share one stay together
    links: tuple[str, ...] = field(default=(), compare=False, repr=False)  # ids or titles of other sources

    def row(self) -> dict[str, str]:
        """What output and logs show of a passage."""
        return {"source": self.source, "title": self.title, "text": self.text}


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
