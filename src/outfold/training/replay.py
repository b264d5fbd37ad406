"""The fixed-bank replay: the questions and labels stay as they are, and only their scorer's training varies.

Every scorer starts where the run did. One that trains in full takes as many steps for each question of the bank as
the run's own solver took, whether it is given the whole bank or one fold.
"""

from collections.abc import Sequence
from functools import partial
from itertools import batched
from math import ceil
from random import Random

from outfold.agents.rollout import Agent
from outfold.exclusion import scoring_fold
from outfold.progress import Progress
from outfold.records import Question
from outfold.runs import WARM, Journal, Log, Row, Run
from outfold.seeds import derive_seed
from outfold.training.admission import Candidate, Verdict, admitted_in, verify_labels
from outfold.training.batches import batch_of
from outfold.training.roles import SOLVER, Roles
from outfold.training.steps import Steps

ARMS = (
    *("untrained", "coupled", "same_source", "full_data", "by_question", "by_source", "by_source_half"),
    *("coupled_msv", "by_source_msv"),
)
UNTRAINED = "untrained"
Part = tuple[str, Sequence[Question]]  # a role, and its questions


class Replay:
    def __init__(self, agent: Agent, run: Run, journal: Journal, progress: Progress) -> None:
        self.run, self.journal, self.progress, self.config = run, journal, progress, journal.config
        self.roles = Roles(agent, journal)
        self.steps = Steps(agent, self.roles)

    def play(self, bank: Sequence[Question], updates: int) -> None:
        """Log each arm's answers to the bank, with the arm's name for their stage."""
        if WARM in self.run.checkpoints:
            self.journal.step(WARM, 0, 0, partial(self.roles.adopt, WARM, self.run.checkpoint_path(WARM), []))
        last = self.run.checkpoint_path(self.run.checkpoint(None))
        self.journal.step(SOLVER, 0, 0, partial(self.roles.adopt, SOLVER, last, [q.source for q in bank]))
        self._score("untrained", [(UNTRAINED, bank)])
        self._score("coupled", [(SOLVER, bank)])
        self._score("full_data", self._train([("auxiliary-all", bank)], updates))
        shuffled, count = Random(self.config.seed).sample(bank, len(bank)), self.config.folds.count
        dealt: list[Part] = [(f"auxiliary-question-{fold}", shuffled[fold::count]) for fold in range(count)]
        self._score("by_question", _crossed(self._train(dealt, updates)))
        folds = self._by_source("auxiliary-source", bank)
        self._score("by_source_half", _crossed(self._train(folds, ceil(updates / 2))), excluded=True)
        self._score("by_source", _crossed(self._train(folds, updates)), excluded=True)
        self._score("same_source", folds)
        verified = self._verify(bank)
        self._score("coupled_msv", self._train([("auxiliary-msv", verified)], updates))
        folds = self._by_source("auxiliary-msv-source", verified)
        self._score("by_source_msv", _crossed(self._train(folds, updates)), excluded=True)

    def _by_source(self, name: str, bank: Sequence[Question]) -> list[Part]:
        return [
            (f"{name}-{fold}", [question for question in bank if self.run.folds[question.source or ""] == fold])
            for fold in range(self.config.folds.count)
        ]

    def _train(self, parts: list[Part], updates: int) -> list[Part]:
        """Bring each role up to this many updates."""
        settings = self.config.solver
        for role, questions in (part for part in parts if part[1]):
            self.progress.stage(f"Training {role}", updates)
            for step in range(updates):
                size, seed = min(settings.batch, len(questions)), derive_seed(self.config.seed, role)
                place, batch = {"round": 1, "stage": role, "step": step}, batch_of(questions, size, step, seed)
                self.journal.step(
                    role, 1, step, partial(self.steps.update_solver, place, role, batch, settings.learning_rate)
                )
                self.progress.advance()
        return parts

    def _score(self, arm: str, parts: list[Part], *, excluded: bool = False) -> None:
        def score(step: int, role: str, questions: Sequence[Question]) -> Row:
            for question in questions if excluded else ():
                self.roles.history.require_unseen(self.roles.version(role), question.source or "")
            self.steps.score({"round": 1, "stage": arm, "step": step}, role, questions)
            return {}

        batches = [(role, batch) for role, questions in parts for batch in self._batches(questions)]
        self.progress.stage(f"Scoring as {arm.replace('_', ' ')}", len(batches))
        for step, (role, batch) in enumerate(batches):
            self.journal.step(arm, 1, step, partial(score, step, role, batch))
            self.progress.advance()

    def _verify(self, bank: Sequence[Question]) -> list[Question]:
        def verify(step: int, questions: Sequence[Question]) -> Row:
            place = {"round": 1, "stage": "msv", "step": step}
            answer = self.steps.answerer(UNTRAINED, place, "msv")
            checked = verify_labels([Candidate(question, Verdict.ADMITTED) for question in questions], answer)
            self.journal.log(Log.PROPOSALS, (place | candidate.row() for candidate in checked))
            return {}

        self.progress.stage("Verifying labels", len(batches := self._batches(bank)))
        for step, batch in enumerate(batches):
            self.journal.step("msv", 1, step, partial(verify, step, batch))
            self.progress.advance()
        return admitted_in(self.journal.rows(Log.PROPOSALS))

    def _batches(self, questions: Sequence[Question]) -> list[Sequence[Question]]:
        return list(batched(questions, self.config.admission.batch, strict=False))


def _crossed(parts: list[Part]) -> list[Part]:
    """Each part's questions, with the role of the next part."""
    return [(parts[scoring_fold(fold, len(parts))][0], questions) for fold, (_, questions) in enumerate(parts)]
