"""The warm start: supervised steps on the bundled examples, for a model that could earn no reward unaided.

Each example is taught three ways: searching for its answer, reading its sentence, and writing its question.
"""

from collections import defaultdict
from functools import cached_property

from outfold.agents.episode import Action, Propose, Solve, Task
from outfold.agents.rollout import Agent
from outfold.answers import contains
from outfold.config import WarmSettings
from outfold.engine.gradient import Weighted
from outfold.seeds import derive_seed
from outfold.training.batches import batch_of
from outfold.training.examples import Examples

RAMP_STEPS = 3
Lesson = tuple[Task, list[list[Action]]]  # a task, and the ways to do it


class WarmStart:
    def __init__(self, agent: Agent, examples: Examples, settings: WarmSettings, seed: int) -> None:
        self.agent, self.examples, self.settings, self.seed = agent, examples, settings, seed

    def step(self, number: int) -> tuple[list[list[Weighted]], float]:
        """The weighted traces of one step, and its learning rate."""
        batch = batch_of(self._lessons, self.settings.batch, number, derive_seed(self.seed, "warm"))
        shown = [
            [self.agent.demonstrate(task, actions, self.examples.index) for actions in ways] for task, ways in batch
        ]
        groups = [[episode.trace for episode in group if episode is not None] for group in shown]
        share = 1 / max(sum(map(len, groups)), 1)
        rate = self.settings.learning_rate * min((number + 1) / RAMP_STEPS, 1 - number / self.settings.updates)
        return [[(trace, share) for trace in group] for group in groups], rate

    @cached_property
    def _lessons(self) -> list[Lesson]:
        ways: dict[Task, list[list[Action]]] = defaultdict(list)
        for example in self.examples.questions:
            question, answer = example.text, Action(answer=example.answers[0])
            ways[Solve(question)].append([Action(query=question), answer])
            ways[Solve(question, example.evidence)].append([answer])
            ways[Propose(example.evidence[0], 1)].append([Action(answer=answer.answer, question=question)])
        for chain in self.examples.chains:
            question, label = chain.question.text, chain.question.answers[0]
            hits = self.examples.index.search([question], self.agent.settings.top_k)[0]
            again = [] if any(contains(hit.passage.text, label) for hit in hits) else [Action(query=chain.bridge)]
            ways[Solve(question)].append([Action(query=question), *again, Action(answer=label)])
            ways[Propose(chain.seed, 2)].append([Action(query=chain.bridge), Action(answer=label, question=question)])
        return list(ways.items())
