"""The token record of an episode, and the interface that steers its sampling."""

from dataclasses import dataclass, field
from typing import NamedTuple, Protocol


class Choice(NamedTuple):
    """The tokens allowed at one position: `ids`, and with `prose` every token that can be part of a plain line."""

    ids: frozenset[int]
    prose: bool = False
    temperature: float = 1.0


class Pick(NamedTuple):
    """A token that the policy chose. `choice` is None where it chose from the whole vocabulary."""

    position: int
    choice: Choice | None
    logprob: float


@dataclass(slots=True)
class Trace:
    """Every id that the model saw or wrote. Only `picks` get gradient."""

    ids: list[int] = field(default_factory=list)
    picks: list[Pick] = field(default_factory=list)
    sampled_elsewhere: bool = False  # by another engine, whose probabilities differ a little from ours

    @property
    def context(self) -> list[int]:
        """The ids that some pick depends on."""
        return self.ids[: self.picks[-1].position]


class Guide(Protocol):
    """Steers one turn: what may come next, and when the turn is over."""

    @property
    def done(self) -> bool: ...

    @property
    def choice(self) -> Choice | None: ...

    def advance(self, token: int) -> None: ...

    def draft(self) -> list[int]:
        """A guess at the next tokens. It changes the speed of sampling, never its outcome."""


def common_length(*lists: list[int]) -> int:
    """Of the start that they all share."""
    first, second = min(lists), max(lists)
    differing = (at for at, (ours, theirs) in enumerate(zip(first, second, strict=False)) if ours != theirs)
    return next(differing, min(len(first), len(second)))


def forced_token(choice: Choice | None) -> int | None:
    """The token that `choice` leaves no alternative to, if any."""
    if choice is not None and not choice.prose and len(choice.ids) == 1:
        return next(iter(choice.ids))
    return None


def record(trace: Trace, guide: Guide, token: int, logprob: float = 0.0) -> None:
    """Append `token` to the trace and move the guide on. A forced token is no pick."""
    if forced_token(guide.choice) is None:
        trace.picks.append(Pick(len(trace.ids), guide.choice, logprob))
    trace.ids.append(token)
    guide.advance(token)
