"""The three kinds of step in a round: a proposer update, a batch of generated questions, and a solver update."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import chain, count
from statistics import fmean

from outfold.agents.episode import Episode, Propose, Solve
from outfold.agents.rollout import Agent
from outfold.exclusion import excluded_sources
from outfold.records import Question
from outfold.runs import Log, Row
from outfold.seeds import derive_seed
from outfold.training import rewards
from outfold.training.admission import (
    Answer,
    Candidate,
    as_question,
    confirmed,
    fault,
    screen,
    settle_labels,
    verify_labels,
)
from outfold.training.roles import PROPOSER, SOLVER, Roles


class Steps:
    """`place` is the round, stage and number of a step. It goes into the log, and seeds the step's sampling."""

    def __init__(self, agent: Agent, roles: Roles) -> None:
        self.agent, self.roles, self.journal, self.config = agent, roles, roles.journal, roles.journal.config

    def update_proposer(self, place: Row, tasks: Sequence[Propose], scorer_of: Callable[[list[str]], str]) -> Row:
        """HRPO. `scorer_of` names the role that answers a question that rests on some sources.

        The default method pays for difficulty only if readings confirm the label, and does not score the rest.
        """
        with self.agent.engine.before_update(self.roles.adapter(PROPOSER)):
            proposals = [group[0] for group in self._sample(PROPOSER, tasks, 1, place)]
        questions = [as_question(proposal) for proposal in proposals]
        by_scorer: dict[str, list[int]] = defaultdict(list)
        scorable = {at: q for at, q in enumerate(questions) if rewards.is_scorable(q.text, q.answers[0])}
        refused = self._unconfirmed(place, scorable) if self.config.method == "default" else set()
        for at in scorable:
            if at not in refused:
                by_scorer[scorer_of(self._sources(questions[at]))].append(at)
        answers: list[list[Episode]] = [[] for _ in tasks]
        scorers: list[str | None] = [None] * len(tasks)
        for role, members in by_scorer.items():
            # Seeded by question, so that arms differ only where their solvers do.
            seeds = [self._seed(place, "feedback", at) for at in members]
            asked = [Solve(questions[at].text) for at in members]
            found = self.agent.run(self.roles.adapter(role), asked, rollouts=self.config.solver.rollouts, seeds=seeds)
            for at, group in zip(members, found, strict=True):
                answers[at], scorers[at] = group, self.roles.version(role)
        earned = [
            rewards.proposer_reward(p, [e.answer for e in group]) for p, group in zip(proposals, answers, strict=True)
        ]
        advantages = rewards.standardise_within(earned, [task.hops for task in tasks])
        groups = [[(p.trace, advantage / len(tasks))] for p, advantage in zip(proposals, advantages, strict=True)]
        sources = [task.seed.source for task in tasks]
        update = self.roles.update(PROPOSER, groups, self.config.proposer.learning_rate, sources)
        for question, group, scorer, reward in zip(questions, answers, scorers, earned, strict=True):
            self._log(place, question, group, scorer, update["version"], reward)
        counts = {"groups": len(tasks), "scored": len(scorable) - len(refused), "no_advantage": advantages.count(0.0)}
        return update | {"reward": fmean(earned), **counts}

    def generate(
        self, place: Row, tasks: Sequence[Propose], known: Sequence[Question], *, msv: bool
    ) -> list[Candidate]:
        """One candidate for each task: the best formed of its samples."""
        settings = self.config.admission

        def merit(proposal: Episode) -> tuple[bool, float]:
            return fault(proposal, strict=settings.strict) is None, rewards.format_score(proposal)

        best = [max(group, key=merit) for group in self._sample(PROPOSER, tasks, settings.candidates, place)]
        candidates = screen(best, known, strict=settings.strict)
        if self.agent.guided and settings.readings:
            reader = self.answerer(PROPOSER, place, "confirm")
            candidates = settle_labels(candidates, reader, settings.readings, settings.confirmations)
        if msv:
            candidates = verify_labels(candidates, self.answerer(SOLVER, place, "msv"))
        self.journal.log(Log.PROPOSALS, (place | candidate.row() for candidate in candidates))
        return candidates

    def update_solver(self, place: Row, role: str, questions: Sequence[Question], learning_rate: float) -> Row:
        """GRPO."""
        solver, rollouts = self.roles.version(role), self.config.solver.rollouts
        with self.agent.engine.before_update(self.roles.adapter(role)):
            answers = self._sample(role, [Solve(question.text) for question in questions], rollouts, place)
        earned = [
            rewards.matches([e.answer for e in group], q.answers) for q, group in zip(questions, answers, strict=True)
        ]
        share = 1 / (len(questions) * rollouts)
        groups = [
            [
                (episode.trace, advantage * share)
                for episode, advantage in zip(group, rewards.standardise(found), strict=True)
            ]
            for group, found in zip(answers, earned, strict=True)
        ]
        update = self.roles.update(role, groups, learning_rate, chain(*map(self._sources, questions)))
        for question, group, found in zip(questions, answers, earned, strict=True):
            self._log(place, question, group, solver, update["version"], fmean(found))
        dead = sum(len(set(found)) == 1 for found in earned)
        return update | {"reward": fmean(map(fmean, earned)), "groups": len(questions), "no_advantage": dead}

    def score(self, place: Row, role: str, questions: Sequence[Question]) -> None:
        """Log the role's answers, and train nothing. They are seeded by question, so that roles compare in pairs."""
        seeds = [derive_seed(self.config.seed, "score", question.text) for question in questions]
        asked = [Solve(question.text) for question in questions]
        answers = self.agent.run(self.roles.adapter(role), asked, rollouts=self.config.solver.rollouts, seeds=seeds)
        for question, group in zip(questions, answers, strict=True):
            reward = fmean(rewards.matches([episode.answer for episode in group], question.answers))
            self._log(place, question, group, self.roles.version(role), None, reward)

    def _unconfirmed(self, place: Row, questions: dict[int, Question]) -> set[int]:
        """The proposer does the reading. A scorer that confirmed a label would be the likelier to repeat it."""
        readings = needed = self.config.proposer.readings
        if self.agent.guided:  # a model that needs guidance is seldom unanimous
            readings, needed = self.config.admission.readings, self.config.admission.confirmations
        if not readings:
            return set()
        found = confirmed(list(questions.values()), self.answerer(PROPOSER, place, "confirm"), readings, needed)
        return {at for at, is_confirmed in zip(questions, found, strict=True) if not is_confirmed}

    def answerer(self, role: str, place: Row, purpose: str) -> Answer:
        calls = count()

        def answer(asked: list[Solve], samples: int) -> list[list[str]]:
            groups = self._sample(role, asked, samples, place | {"purpose": purpose, "call": next(calls)})
            return [[episode.answer for episode in group] for group in groups]

        return answer

    def _sources(self, question: Question) -> list[str]:
        return excluded_sources(self.config.method, question.source, (found.source for found in question.evidence))

    def _seed(self, place: Row, *more: object) -> int:
        return derive_seed(self.config.seed, *place.values(), *more)

    def _sample(self, role: str, tasks: Sequence[Propose | Solve], rollouts: int, place: Row) -> list[list[Episode]]:
        seeds = [self._seed(place, at) for at in range(len(tasks))]
        return self.agent.run(self.roles.adapter(role), tasks, rollouts=rollouts, seeds=seeds)

    def _log(
        self,
        place: Row,
        question: Question,
        answers: Sequence[Episode],
        solver: str | None,
        trained: str | None,
        reward: float,
    ) -> None:
        row = {
            "source": question.source,
            "question": question.text,
            "label": question.answers[0],
            "other_labels": question.answers[1:],
            "hops": question.hops,
            "evidence": "\n\n".join(f"{passage.title}\n{passage.text}" for passage in question.evidence),
            "evidence_sources": list(dict.fromkeys(passage.source for passage in question.evidence)),
            "responses": [episode.answer for episode in answers],
            "searches": [episode.searches for episode in answers],
            "stops": [episode.stop for episode in answers],
            "reward": reward,
            "solver": solver,
            "trained": trained,
            "rank": answers[0].rank if answers else 0,
        }
        self.journal.log(Log.EPISODES, [place | row])
