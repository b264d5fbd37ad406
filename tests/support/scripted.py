"""A policy that says what it is told to, for testing the episode loop apart from any model."""

from types import SimpleNamespace

from outfold.agents.rollout import Agent
from outfold.config import AgentSettings, EngineSettings, ProposerSettings
from outfold.engine.trace import record
from outfold.records import Hit


class ScriptedEngine:
    """Each turn is text or token ids. The last turn repeats."""

    settings, context_tokens = EngineSettings(), None

    def __init__(self, tokenizer, turns):
        self.tokenizer, self.turns, self.end_tokens = tokenizer, turns, frozenset([tokenizer.eos_token_id])
        self.seen = []  # the ids of the first episode before each of its turns

    def session(self, adapter, groups, seeds):
        traces = [trace for group in groups for trace in group]

        def generate(guides):
            turn = self.turns[min(len(self.seen), len(self.turns) - 1)]
            self.seen.append(list(traces[0].ids))
            ids = self.tokenizer.encode(turn, add_special_tokens=False) if isinstance(turn, str) else turn
            for index, guide in guides.items():
                for token in [*ids, self.tokenizer.eos_token_id]:
                    if not guide.done:
                        record(traces[index], guide, token)

        return SimpleNamespace(generate=generate)


class Always:
    """A retriever that finds the same passages for every query."""

    def __init__(self, *passages):
        self.passages = passages

    def search(self, queries, k):
        return [[Hit(passage, 1.0) for passage in self.passages[:k]] for _ in queries]


def scripted_agent(tokenizer, script, retriever, **settings):
    return Agent(
        ScriptedEngine(tokenizer, script), retriever, AgentSettings(decoding="free", **settings), ProposerSettings()
    )
