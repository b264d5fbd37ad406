"""Folds, training history, cross-fold scoring and the audit log, for any data with a source key."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from outfold.errors import UserError
from outfold.exclusion import History, scoring_fold
from outfold.records import Passage
from outfold.runs.journal import write_rows
from outfold.splitting import split_sources
from outfold.training.rewards import difficulty, matches

Respond = Callable[[str, list[str]], Sequence[Sequence[str]]]  # a scorer's name and questions, to responses to each


@dataclass(frozen=True, slots=True)
class Proposal:
    """A model judge needs `evidence` to audit it, and the gold judge `reference`."""

    source: str
    question: str
    label: str
    evidence: str | None = None
    reference: str | None = None


class CrossFit:
    """Each fold has a scorer, which trains on that fold alone and scores the fold before it.

    Scorers are yours. This class knows them by name, and by what you say they trained on.
    """

    def __init__(self, folds: Mapping[str, int], *, base: str = "base", log: str | Path | None = None) -> None:
        """`folds` maps each source to 0, 1, ... Every scorer starts as `base`. Scores are appended to `log`."""
        self.folds, self.log, numbers = dict(folds), log, set(folds.values())
        if len(numbers) < 2 or numbers != set(range(len(numbers))):
            raise UserError("There must be at least two folds, numbered from 0 without a gap.")
        self.scorers = [base] * len(numbers)
        self.history = History()
        self.history.record(base, None, [])

    @classmethod
    def from_texts(
        cls,
        texts: Mapping[str, str],
        *,
        keys: Mapping[str, str] | None = None,
        count: int = 2,
        seed: int = 0,
        base: str = "base",
        log: str | Path | None = None,
    ) -> CrossFit:
        """Split sources, given their texts. Copies stay together, and so do sources with the same one of `keys`."""
        keyed = {source: (key,) for source, key in (keys or {}).items()}
        passages = (Passage(source, source, text, keyed.get(source, ())) for source, text in texts.items())
        return cls(split_sources(passages, count, seed).folds, base=base, log=log)

    def fold_of(self, source: str) -> int:
        if source not in self.folds:
            raise UserError(f"The source {source!r} is in no fold.")
        return self.folds[source]

    def by_fold[Item](self, items: Iterable[Item], source: Callable[[Item], str]) -> list[list[Item]]:
        """The items that each fold's scorer may train on."""
        parts: list[list[Item]] = [[] for _ in self.scorers]
        for item in items:
            parts[self.fold_of(source(item))].append(item)
        return parts

    def trained(self, fold: int, name: str, sources: Iterable[str], *, parent: str | None = None) -> None:
        """`name` is now this fold's scorer. It trained on `sources`, from `parent` or else the fold's last scorer."""
        if name in self.history or (parent is not None and parent not in self.history):
            raise UserError(f"A scorer needs a new name and a known parent; got {name!r} and {parent!r}.")
        self.history.record(name, parent or self.scorers[fold], sources)
        self.scorers[fold] = name

    def scorer_of(self, source: str) -> str:
        """The name of the scorer for this source. Raises `Leak` if it, or a parent, trained on the source."""
        name = self.scorers[scoring_fold(self.fold_of(source), len(self.scorers))]
        self.history.require_unseen(name, source)
        return name

    def score(self, proposals: Sequence[Proposal], respond: Respond, *, round: int = 1, step: int = 0) -> list[float]:
        """The difficulty of each proposal, from its scorer's responses. `respond` is called once for each scorer."""
        places = defaultdict(list)
        responses: dict[int, tuple[str, list[str]]] = {}
        for place, proposal in enumerate(proposals):
            places[self.scorer_of(proposal.source)].append(place)
        for name, members in places.items():
            found = respond(name, [proposals[place].question for place in members])
            if len(found) != len(members) or any(isinstance(some, str) or len(some) < 2 for some in found):
                raise UserError("`respond` must give a list of two or more responses for each question.")
            responses |= {place: (name, list(some)) for place, some in zip(members, found, strict=True)}
        rows: list[dict[str, Any]] = [
            {key: value for key, value in asdict(proposal).items() if value is not None}
            | {"solver": responses[place][0], "responses": responses[place][1], "round": round, "step": step}
            for place, proposal in enumerate(proposals)
        ]
        if self.log is not None:
            write_rows(Path(self.log), rows, "ab")
        return [difficulty(matches(row["responses"], [row["label"]])) for row in rows]
