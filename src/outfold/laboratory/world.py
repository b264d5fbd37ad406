"""A world of fact sheets, one for each person, and the truth about it.

A sheet is a list of statements such as "Letter: Bako colour red." A disputed fact is stated twice, and the more
trusted witness is right. A partner is another person, so "Please give Bako partner colour" takes two hops.
"""

from dataclasses import dataclass
from itertools import product
from random import Random
from typing import Annotated

from pydantic import Field

from outfold.config import Section
from outfold.records import Passage, Question
from outfold.seeds import derive_seed

NAMES = tuple("".join(letters) for letters in product("BDFGKLMNPRTV", "aiou", "bdkz", "o"))
WITNESSES = ("Register", "Court", "Census", "Ledger", "Letter", "Diary", "Neighbour", "Rumour")  # most trusted first
VALUES = {
    "colour": ("red", "blue", "green", "amber", "black", "white", "grey", "pink", "brown", "violet"),
    "trade": ("baker", "smith", "weaver", "miller", "potter", "mason", "tailor", "cooper", "tanner", "brewer"),
    "animal": ("goat", "horse", "crow", "otter", "hare", "goose", "mule", "owl", "ferret", "dog"),
}
LINK = "partner"
OPENERS = (
    ("Please", "Now", "Kindly", "Quickly", "Next", "Finally"),
    ("tell", "find", "report", "show", "fetch", "list"),
)
MOST_HELD_OUT = 64

Share = Annotated[float, Field(ge=0, le=1)]


class Dials(Section):
    sources: int = Field(default=24, ge=4, le=len(NAMES) - MOST_HELD_OUT)  # people
    held_out: int = Field(default=MOST_HELD_OUT, ge=4, le=MOST_HELD_OUT)  # other people, to be scored on
    disputed: Share = 0.5  # of the facts
    copies: Share = 0.0  # of the sheets: each has a second source, with its statements in another order
    links: Share = 1.0  # of the people: each has a partner


@dataclass(frozen=True, slots=True)
class World:
    passages: list[Passage]
    facts: dict[tuple[str, str], str]  # a person and a relation, to the true value

    def paths(self, person: str, hops: int) -> list[tuple[str, ...]]:
        """The relations that a question of this many hops can follow."""
        if hops == 1:
            return [(relation,) for relation in (*VALUES, LINK) if (person, relation) in self.facts]
        return [(LINK, relation) for relation in VALUES if (person, LINK) in self.facts]

    def question(self, person: str, path: tuple[str, ...], random: Random) -> Question:
        text = " ".join([*map(random.choice, OPENERS), person, *path])
        return Question(text, (self.truth(text) or "",), person, hops=len(path))

    def questions(self, hops: int, random: Random) -> list[Question]:
        """One for each fact that takes this many hops."""
        people = dict.fromkeys(person for person, _ in self.facts)
        return [self.question(person, path, random) for person in people for path in self.paths(person, hops)]

    def truth(self, question: str) -> str | None:
        """The answer to a question, or None if it has none."""
        asked = [word for word in question.split() if word not in OPENERS[0] + OPENERS[1]]
        found = asked[0] if len(asked) > 1 else None
        for relation in asked[1:]:
            found = self.facts.get((found or "", relation))
        return found


def make_worlds(dials: Dials, *seed: object) -> tuple[World, World]:
    """A world to train in, and one of other people to be scored in."""
    names = Random(derive_seed("names", *seed)).sample(NAMES, len(NAMES))
    return (
        _make_world(names[-dials.sources :], dials, seed),
        _make_world(names[: dials.held_out], dials, seed),
    )


def _make_world(people: list[str], dials: Dials, seed: tuple[object, ...]) -> World:
    passages, facts = [], {}
    for person in people:
        # Each person has their own draws, so turning one dial leaves the rest of the world as it was.
        random, statements = Random(derive_seed("person", person, *seed)), []
        copied, linked = random.random() < dials.copies, random.random() < dials.links
        for relation, values in (VALUES | {LINK: [other for other in people if other != person]}).items():
            stated, witnesses = random.sample(values, 2), sorted(random.sample(WITNESSES, 2), key=WITNESSES.index)
            disputed, alone = random.random() < dials.disputed, random.choice(WITNESSES)
            if relation != LINK or linked:
                facts[person, relation] = stated[0]
                said = zip(witnesses if disputed else [alone], stated, strict=False)
                statements += [f"{witness}: {person} {relation} {value}." for witness, value in said]
        for source in [person, f"{person} (copy)"][: 1 + copied]:
            passages.append(Passage(source, person, " ".join(random.sample(statements, len(statements)))))
    return World(passages, facts)
