"""The warm start: supervised steps on the bundled examples, for a model that could earn no reward unaided."""

from collections.abc import Iterator
from random import Random

from outfold.agents.rollout import Agent
from outfold.config import WarmSettings
from outfold.engine.gradient import Weighted
from outfold.engine.trace import Trace
from outfold.records import Passage
from outfold.seeds import derive_seed
from outfold.training.batches import batch_of
from outfold.training.examples import Chain, Examples
from outfold.training.lessons import Lessons

RAMP_STEPS = 3
WRITTEN = 0.5  # the share of passages whose questions are also written, which teaches the proposer


class WarmStart:
    def __init__(self, agent: Agent, examples: Examples, settings: WarmSettings, seed: int) -> None:
        self.examples, self.settings, self.seed = examples, settings, seed
        self.lessons = Lessons(agent, examples.index)
        self.topics: list[Passage | Chain] = [*examples.by_passage, *examples.chains]

    def step(self, number: int) -> tuple[list[list[Weighted]], float]:
        """The weighted traces of one step, and its learning rate."""
        random, settings = Random(derive_seed(self.seed, "warm", number)), self.settings
        topics = batch_of(self.topics, settings.batch, number, derive_seed(self.seed, "warm"))
        groups = [group for topic in topics for group in self._groups(topic, random)]
        share = 1 / max(sum(map(len, groups)), 1)
        rate = settings.learning_rate * min((number + 1) / RAMP_STEPS, 1 - number / settings.updates)
        return [[(trace, share) for trace in group] for group in groups], rate

    def _groups(self, topic: Passage | Chain, random: Random) -> Iterator[list[Trace]]:
        if isinstance(topic, Chain):
            yield self.lessons.answering_chain(topic)
            yield self.lessons.proposing_chain(topic)
        else:
            yield self.lessons.answering(topic, self.examples.by_passage[topic], random)
            if random.random() < WRITTEN:
                yield self.lessons.proposing(self.examples.by_passage[topic])
