"""The loop. Every piece of work is a step of the journal, so running it again resumes it."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import count
from math import ceil
from pathlib import Path

from outfold.agents.rollout import Agent
from outfold.errors import UserError
from outfold.exclusion import scoring_fold
from outfold.progress import Progress
from outfold.records import Question
from outfold.runs import WARM, Journal, Log, Row, Run
from outfold.seeds import derive_seed
from outfold.training import admission
from outfold.training.admission import Candidate, Verdict
from outfold.training.batches import batch_of
from outfold.training.examples import bundled_examples
from outfold.training.roles import SOLVER, Roles, auxiliary
from outfold.training.seeding import Seeding
from outfold.training.steps import Steps
from outfold.training.warm import WarmStart


class Loop:
    def __init__(self, agent: Agent, journal: Journal, progress: Progress, labelled: Sequence[Question] = ()) -> None:
        """`labelled` are the training questions of the supervised method."""
        self.agent, self.journal, self.progress, self.labelled = agent, journal, progress, labelled
        self.config = journal.config
        self.roles = Roles(agent, journal)
        self.steps = Steps(agent, self.roles)
        self.seeding = Seeding(journal.index, self.config, journal.folds)
        # What has been admitted, by round. Round 0 is the probe.
        self.admitted: dict[int, list[Question]] = {}
        for row in journal.rows(Log.PROPOSALS):
            self._note(row["round"], [Candidate.from_row(row)])
        self._draws = {"proposer": 0, "admission": 0}

    def round(self, number: int) -> None:
        if self.config.method == "supervised":
            questions = self.labelled
        else:
            # Trained just before they are needed, so never after the last round.
            if self.config.cross_fitted and number > 1 and self.config.proposer.updates:
                for fold in range(self.config.folds.count):
                    self.train_auxiliary(number - 1, fold)
            self.train_proposer(number)
            questions = self.admit(number)
        self.train_solver(number, SOLVER, questions, self.config.solver.updates)
        self.roles.keep(SOLVER, number, f"round-{number}")

    def scorer_of(self, sources: list[str]) -> str:
        """The role whose answers reward a question that rests on these sources, its seed first."""
        if not self.config.cross_fitted:
            return SOLVER
        role = auxiliary(scoring_fold(self.journal.folds[sources[0]], self.config.folds.count))
        for source in sources:
            self.roles.history.require_unseen(self.roles.version(role), source)
        return role

    def warm_start(self) -> None:
        settings = self.config.warm
        if not (self.agent.guided and settings.updates):
            return
        if other := settings.reuse:
            self._step(0, "warm", 0, lambda _: self.roles.adopt(WARM, Run(Path(other)).checkpoint_path(WARM), []))
        else:
            with bundled_examples() as examples:
                lessons = WarmStart(self.agent, examples, settings, self.config.seed)

                def learn(place: Row) -> Row:
                    return self.roles.update(WARM, *lessons.step(place["step"]), sources=[])

                self._stage(0, "warm", "warm start", settings.updates, learn)
        self.roles.keep(WARM, 0, WARM)

    def make_probe(self) -> list[Question]:
        """Questions by the untrained proposer, from seeds that training never uses."""

        def generate(place: Row) -> Row:
            return self._note(0, self.steps.generate(place, self.seeding.probe, [], msv=False))

        self._stage(0, "probe", "probe questions", int(bool(self.seeding.probe)), generate)
        return self.admitted.get(0, [])

    def train_proposer(self, number: int) -> None:
        def update(place: Row) -> Row:
            tasks, draws = self.seeding.draw("proposer", self._draws["proposer"], self.config.proposer.batch)
            return self.steps.update_proposer(place, tasks, self.scorer_of) | {"draws": draws}

        self._stage(number, "proposer", "proposer", self.config.proposer.updates, update)

    def admit(self, number: int) -> list[Question]:
        """Generate until enough questions are admitted, or the attempts run out."""
        settings = self.config.admission
        wanted, budget = settings.questions, settings.questions * settings.attempts
        counts: dict[str, int] = {}

        def generate(place: Row) -> Row:
            tried, admitted = sum(counts.values()), counts.get(Verdict.ADMITTED, 0)
            expected = ceil((wanted - admitted) * (tried + 1) / (admitted + 1))
            size = min(settings.batch, budget - tried, expected)
            tasks, draws = self.seeding.draw("admission", self._draws["admission"], size)
            known = [question for questions in self.admitted.values() for question in questions]
            return self._note(number, self.steps.generate(place, tasks, known, msv=self.config.msv)) | {"draws": draws}

        self.progress.stage(self._label(number, "new questions"), wanted)
        for step in count():
            if counts.get(Verdict.ADMITTED, 0) >= wanted or sum(counts.values()) >= budget:
                break
            found = self._step(number, "admission", step, generate)["verdicts"]
            counts = {verdict: counts.get(verdict, 0) + found.get(verdict, 0) for verdict in counts | found}
            self.progress.advance(found.get(Verdict.ADMITTED, 0))
        if not self.admitted.get(number):
            raise UserError(f"Round {number} admitted no question: {admission.describe(counts)}. {_ADVICE}")
        questions = self.admitted[number]
        self.journal.step("admitted", number, 0, lambda: {"verdicts": counts, **admission.diversity(questions)})
        self.progress.say(f"Round {number} proposals: {admission.describe(counts)}.")
        return questions

    def train_auxiliary(self, number: int, fold: int) -> None:
        questions = [
            question for question in self.admitted[number] if self.journal.folds[question.source or ""] == fold
        ]
        if not questions:
            rows = (row for row in self.journal.rows(Log.PROPOSALS) if row["round"] == number)
            counts = admission.tally(
                Candidate.from_row(row) for row in rows if self.journal.folds[row["source"]] == fold
            )
            found = admission.describe(counts) or "none was proposed"
            raise UserError(f"Round {number} admitted no question from fold {fold}: {found}. {_ADVICE}")
        updates = ceil(self.config.solver.updates * self.config.solver.auxiliary_budget)
        self.train_solver(number, auxiliary(fold), questions, updates)

    def train_solver(self, number: int, role: str, questions: Sequence[Question], updates: int) -> None:
        settings = self.config.solver
        size = min(settings.batch, len(questions))
        # The supervised method has one set of questions, and goes on through it from round to round.
        order, done = (0, (number - 1) * updates) if self.config.method == "supervised" else (number, 0)

        def update(place: Row) -> Row:
            batch = batch_of(questions, size, done + place["step"], derive_seed(self.config.seed, role, order))
            return self.steps.update_solver(place, role, batch, settings.learning_rate)

        self._stage(number, role, role.replace("-", " solver "), updates, update)

    def _stage(self, number: int, stage: str, label: str, steps: int, work: Callable[[Row], Row]) -> None:
        if steps:
            self.progress.stage(self._label(number, label), steps)
        for step in range(steps):
            self._step(number, stage, step, work)
            self.progress.advance()

    def _step(self, number: int, stage: str, step: int, work: Callable[[Row], Row]) -> Row:
        result = self.journal.step(stage, number, step, partial(work, {"round": number, "stage": stage, "step": step}))
        if "draws" in result:
            self._draws[stage] = result["draws"]
        if result.get("dropped"):
            self.progress.say(
                f"{self._label(number, stage)}, step {step + 1}: the gradient was not finite, so it was dropped."
            )
        return result

    def _note(self, number: int, candidates: Sequence[Candidate]) -> Row:
        admitted = (candidate.question for candidate in candidates if candidate.verdict is Verdict.ADMITTED)
        self.admitted.setdefault(number, []).extend(admitted)
        return {"verdicts": admission.tally(candidates)}

    def _label(self, number: int, what: str) -> str:
        return f"Round {number} of {self.config.rounds}: {what}" if number else what.capitalize()


_ADVICE = "See proposals.jsonl in the run. More text, a larger model or a higher admission.attempts may help a new run."
