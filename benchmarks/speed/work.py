"""What both sides are given: the model, adapter, prompts, index, budgets and rewards."""

import json
from dataclasses import dataclass
from pathlib import Path
from random import Random

from outfold.agents.episode import Action, Solve
from outfold.agents.rollout import Agent
from outfold.config import AgentSettings, CorpusSettings, EngineSettings, ProposerSettings
from outfold.corpus import read_passages, read_questions
from outfold.engine.engine import Engine
from outfold.retrieval import Index
from outfold.training import rewards
from outfold.training.examples import bundled_examples

ROLLOUTS, LEARNING_RATE, CLIP = 5, 1e-5, 1.0
BUDGETS = AgentSettings(decoding="free", top_k=3, turns=3, turn_tokens=48)
REASONING_TOKENS, QUERY_TOKENS = 96, 16
LESSON_STEPS, LESSON_BATCH = 24, 6


@dataclass(frozen=True)
class Job:
    folder: str
    model: str
    corpus: str
    questions: str
    groups: int  # questions in a step
    device: str = "cpu"
    dtype: str = "float32"
    micro_batch_tokens: int = EngineSettings().micro_batch_tokens
    reuse_gib: float = EngineSettings().reuse_gib

    @property
    def adapter_path(self):
        return Path(self.folder) / "adapter.safetensors"

    def engine(self):
        names = ("device", "dtype", "micro_batch_tokens", "reuse_gib")
        return Engine(self.model, EngineSettings(**{name: getattr(self, name) for name in names}))

    def agent(self, engine, kind=Agent):
        return kind(engine, Index(Path(self.folder) / "index"), BUDGETS, ProposerSettings())

    def draw(self, workload, repeat):
        """Other questions for each repeat. Long episodes come in half the number, and greedy ones in five times."""
        count = {"step_low_sharing": max(1, self.groups // 2), "eval": ROLLOUTS * self.groups}.get(
            workload, self.groups
        )
        return Random(repeat).sample(read_questions(Path(self.questions)), count)

    def prepare(self, lesson_steps=LESSON_STEPS):
        """Build the index, and teach the model the protocol, as a run would have by the middle of its training."""
        if self.adapter_path.exists():
            return
        if not (Path(self.folder) / "index").exists():
            Index.build(read_passages(Path(self.corpus), CorpusSettings()), Path(self.folder) / "index")
        engine = Engine(self.model, EngineSettings(device=self.device))
        agent, adapter = self.agent(engine), engine.new_adapter()
        with bundled_examples() as examples:
            asked = Random(0).sample([some[0] for some in examples.by_passage.values()], lesson_steps * LESSON_BATCH)
            for step in range(lesson_steps):
                ways = [
                    (Solve(q.text), [Action(q.text), Action(answer=q.answers[0])]) for q in asked[step::lesson_steps]
                ]
                shown = filter(None, (agent.demonstrate(*way, examples.index) for way in ways))
                rate = 2e-3 * min((step + 1) / 3, 1 - step / lesson_steps)
                engine.update(adapter, [[(episode.trace, 1 / LESSON_BATCH)] for episode in shown], rate, CLIP)
        self.adapter_path.write_bytes(adapter.serialise(optimiser=False))


class Musing:
    """A turn of sampled text that runs to a fixed length. Its last tokens are the query, or then the answer."""

    choice, exhausted = None, False

    def __init__(self, chat, searches):
        self.chat, self.searches, self.limit = chat, searches, REASONING_TOKENS
        self.written, self.done = [], False

    def advance(self, token):
        self.written.append(token)
        if len(self.written) == self.limit:
            text = self.chat.decode([token % len(self.chat.tokenizer) for token in self.written[-QUERY_TOKENS:]])
            self.action, self.done = Action(query=text) if self.searches else Action(answer=text), True

    def draft(self):
        return []


class MusingAgent(Agent):
    def _turn(self, episode, taught):
        return Musing(self.chat, searches=not episode.actions)


def earned(workload, question, group):
    """Real rewards for `step`. The other workloads alternate them, which gives every episode an advantage."""
    if workload == "step":
        return rewards.matches([episode.answer for episode in group], question.answers)
    return [float(place % 2) for place in range(len(group))]


def counts(groups, scores=()):
    traces = [episode.trace for group in groups for episode in group]
    live = {"live": sum(len(set(some)) > 1 for some in scores) / len(scores)} if scores else {}
    return {"tokens": sum(len(t.ids) for t in traces), "sampled": sum(len(t.picks) for t in traces)} | live


def cached(path, compute):
    if not path.exists():
        path.write_text(json.dumps(compute()))
    return json.loads(path.read_text())
