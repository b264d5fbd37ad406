"""Drills: supervised steps for a guided solver, on questions made by rule from the corpus itself."""

import re
from random import Random

from torch.nn import functional

from outfold.agents.rollout import Agent
from outfold.config import Config
from outfold.engine.engine import Engine
from outfold.records import Passage, Question
from outfold.seeds import derive_seed
from outfold.text import sentences
from outfold.training.gaps import gap_questions
from outfold.training.lessons import Lesson, Lessons, falling_rate, weighed_evenly
from outfold.training.seeding import Seeding

NEIGHBOURS = 5


class Drills:
    def __init__(self, agent: Agent, seeding: Seeding, config: Config) -> None:
        self.seeding, self.settings, self.seed = seeding, config.drill, config.seed
        self.lessons, self.thesaurus = Lessons(agent, agent.retriever), Thesaurus(agent.engine)

    def step(self, number: int) -> Lesson:
        settings = self.settings
        first = number * settings.batch
        passages = [self.seeding.passage("drill", first + at) for at in range(settings.batch)]
        random = Random(derive_seed(self.seed, "drill", first))
        groups = [self.lessons.answering(passage, self.questions(passage, random), random) for passage in passages]
        rate = falling_rate(settings.learning_rate, number, settings.updates)
        return weighed_evenly(groups), rate, [passage.source for passage in passages]

    def questions(self, passage: Passage, random: Random) -> list[Question]:
        usable = (text for text in sentences(passage.text) if not self.seeding.is_in_probe(passage.source, text))
        made = (pair for text in usable for pair in gap_questions(text, self.thesaurus.swap, random))
        return [Question(question, (label,), passage.source) for question, label in dict(made).items()]


class Thesaurus:
    """Words that the base model embeds alike. It knows those that are one token."""

    def __init__(self, engine: Engine) -> None:
        # Byte-level tokenizers mark the start of a word with the first sign, and SentencePiece with the second.
        vocabulary = engine.tokenizer.get_vocab()
        pieces = sorted(piece for piece in vocabulary if re.fullmatch("[Ġ▁][a-z]{4,}", piece))
        self.words = [piece[1:] for piece in pieces]
        self.places = {word: place for place, word in enumerate(self.words)}
        vectors = engine.embeddings([vocabulary[piece] for piece in pieces])
        self.vectors = functional.normalize(vectors - vectors.mean(0), dim=1)

    def swap(self, word: str, random: Random) -> str:
        if word not in self.places or len(self.words) <= NEIGHBOURS:
            return word
        nearest = (self.vectors @ self.vectors[self.places[word]]).topk(NEIGHBOURS + 1).indices.tolist()
        return self.words[random.choice(nearest[1:])]
