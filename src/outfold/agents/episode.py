"""What an agent is asked to do, and the record of what it did."""

from dataclasses import dataclass, field
from enum import StrEnum

from outfold.agents.chat import Quotable
from outfold.engine.trace import Trace
from outfold.records import Passage


@dataclass(frozen=True, slots=True)
class Solve:
    """Answer a question by searching or, if it is given `reading`, from those passages alone."""

    question: str
    reading: tuple[Passage, ...] = ()


@dataclass(frozen=True, slots=True)
class Propose:
    """Write a question and its answer, starting from `seed` and making `hops - 1` searches.

    If it is confined `within` some sources, its searches find no others.
    """

    seed: Passage
    hops: int
    within: frozenset[str] | None = None


Task = Solve | Propose


@dataclass(frozen=True, slots=True)
class Action:
    """One turn: a search, an answer (for a proposer, with its question), or neither."""

    query: str | None = None
    answer: str | None = None
    question: str | None = None
    reasoned: bool = False


class Stop(StrEnum):
    ANSWERED = "answered"
    NO_ACTION = "no_action"
    OUT_OF_TURNS = "out_of_turns"
    OUT_OF_TOKENS = "out_of_tokens"


@dataclass(slots=True)
class Episode:
    task: Task
    trace: Trace = field(default_factory=Trace)
    token_limit: int = 0
    actions: list[Action] = field(default_factory=list)
    evidence: list[Passage] = field(default_factory=list)  # every passage shown, once each
    texts: list[Quotable] = field(default_factory=list)  # theirs, as the ids shown
    titles: list[Quotable] = field(default_factory=list)
    stop: Stop | None = None
    rank: int = 0  # of the process that sampled it

    @property
    def searches(self) -> list[str]:
        """The queries that were run. One in the turn that exhausted the budget was not."""
        made = self.actions if self.stop is None else self.actions[:-1]
        return [action.query for action in made if action.query is not None]

    @property
    def answer(self) -> str:
        return (self.actions[-1].answer or "") if self.stop is Stop.ANSWERED else ""

    @property
    def question(self) -> str:
        """The question that a proposer wrote."""
        return (self.actions[-1].question or "") if self.stop is Stop.ANSWERED else ""

    @property
    def room(self) -> int:
        return self.token_limit - len(self.trace.ids)
