"""Turns questions with known answers into traces for a supervised step.

One question on a passage is searched for, and all of them are then asked after its results. They share that prefix,
so each costs a quarter of an episode.
"""

from collections.abc import Sequence
from random import Random

from outfold.agents.episode import Action, Propose, Solve, Task
from outfold.agents.rollout import Agent
from outfold.agents.searching import Retriever, search
from outfold.answers import contains
from outfold.engine.trace import Trace
from outfold.records import Passage, Question
from outfold.training.examples import Chain

READ = 0.1  # the share of passages that are handed over without a search


class Lessons:
    def __init__(self, agent: Agent, retriever: Retriever) -> None:
        self.agent, self.retriever = agent, retriever

    def answering(self, passage: Passage, questions: Sequence[Question], random: Random) -> list[Trace]:
        searches = ((question, self._found(question)) for question in random.sample(questions, len(questions)))
        first, shown = next(((q, found) for q, found in searches if passage in found), (None, [passage]))

        def read(question: Question) -> list[Trace]:
            return self._shown(Solve(question.text, tuple(shown)), Action(answer=question.answers[0]))

        searched = first and self._shown(Solve(first.text), Action(query=first.text), Action(answer=first.answers[0]))
        if not searched or random.random() < READ:
            return [trace for question in questions for trace in read(question)]
        ending = self.agent.chat.markup("</information>")
        others = (trace for question in questions if question != first for trace in read(question))
        return searched + [_spliced(searched[0], trace, ending) for trace in others]

    def proposing(self, questions: Sequence[Question]) -> list[Trace]:
        ways = ((Propose(q.evidence[0], 1), Action(answer=q.answers[0], question=q.text)) for q in questions)
        return [trace for way in ways for trace in self._shown(*way)]

    def answering_chain(self, chain: Chain) -> list[Trace]:
        question, label = chain.question.text, chain.question.answers[0]
        at_once = any(contains(passage.text, label) for passage in self._found(chain.question))
        again = [] if at_once else [Action(query=chain.bridge)]
        return self._shown(Solve(question), Action(query=question), *again, Action(answer=label))

    def proposing_chain(self, chain: Chain) -> list[Trace]:
        written = Action(answer=chain.question.answers[0], question=chain.question.text)
        return self._shown(Propose(chain.seed, 2), Action(query=chain.bridge), written)

    def _shown(self, task: Task, *actions: Action) -> list[Trace]:
        """The trace of these actions, or none if the grammar or a budget forbids them."""
        episode = self.agent.demonstrate(task, actions, self.retriever)
        return [] if episode is None else [episode.trace]

    def _found(self, question: Question) -> list[Passage]:
        (passages,) = search(self.retriever, [(question.text, None)], self.agent.settings.top_k).values()
        return passages


def _spliced(opening: Trace, closing: Trace, joint: tuple[int, ...]) -> Trace:
    """`opening` up to the last `joint`, and then `closing` from there on, with its picks alone."""
    kept, start = (
        max(at for at in range(len(trace.ids)) if tuple(trace.ids[at : at + len(joint)]) == joint)
        for trace in (opening, closing)
    )
    picks = [pick._replace(position=pick.position - start + kept) for pick in closing.picks]
    return Trace(opening.ids[:kept] + closing.ids[start:], picks)
