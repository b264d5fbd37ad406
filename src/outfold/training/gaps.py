"""Questions made by rule: a phrase is cut from an English sentence, and the words around the gap ask for it.

They are seldom grammatical, but each label is what its question leaves out, as a small proposer's often is not.
"""

import re
from collections.abc import Callable, Iterator
from random import Random
from typing import Literal, NamedTuple

from outfold.answers import contains

DETERMINERS = frozenset({"a", "an", "the", "its", "their", "his"})
OPENERS = DETERMINERS | set(re.findall(r"\w+", "of in on at to for from by with as into called including her"))
FUNCTION_WORDS = (OPENERS - {"called", "including"}) | set(
    re.findall(
        r"\w+",
        "and or but that which who whom whose is are was were be been being has have had it this these those they he "
        "she not than then when where while over under after before between during through also can could may might "
        "will would such more most some many other about against since because if so however both all each there",
    )
)
MARKS = '.,;:()"“”'
PHRASE_WORDS, FEWEST_CLUES = 7, 3
QUESTION_BYTES = 512  # one "word" can be a long URL, and the agent refuses a long question
DROPPED, SWAPPED = 0.12, 0.18  # shares of a question's words, since people seldom repeat a sentence exactly

Swap = Callable[[str, Random], str]  # gives a word like this one, or the same


class Gap(NamedTuple):
    start: int
    end: int
    kind: Literal["name", "year", "number", "phrase"]


def gap_questions(sentence: str, swap: Swap, random: Random) -> Iterator[tuple[str, str]]:
    """Each question, with its label."""
    cut = _Sentence(sentence)
    gaps = {gap[:2]: gap for gap in [*cut.phrases(random), *cut.names_and_numbers()]}
    for gap in gaps.values():
        label = " ".join(cut.written[gap.start : gap.end]).strip(MARKS)
        opening, clues = cut.ask(gap, random)
        clues = [word for word in clues if random.random() >= DROPPED]
        content = [at for at, word in enumerate(clues) if word not in FUNCTION_WORDS]
        for at in content:
            if random.random() < SWAPPED / (1 - DROPPED):
                clues[at] = swap(clues[at], random)
        question = f"{opening} {' '.join(clues)}?"
        is_usable = len(content) >= FEWEST_CLUES and len(question.encode()) <= QUESTION_BYTES
        if is_usable and label and not contains(question, label):
            yield question, label


class _Sentence:
    def __init__(self, text: str) -> None:
        self.written = text.split()
        self.bare = [word.strip(MARKS) for word in self.written]

    def names_and_numbers(self) -> Iterator[Gap]:
        bare, start = self.bare, 0
        while start < len(bare):
            end = start + 1
            if self._is_capital(start) and bare[start].lower() not in FUNCTION_WORDS:
                while self._goes_on(end) and self._is_capital(end + (bare[end] in ("of", "de", "the"))):
                    end += 1
                if end > 1:  # any sentence begins with a capital
                    yield Gap(start, end, "name")
            elif re.search(r"\d", bare[start]):
                while self._goes_on(end) and bare[end] in ("million", "billion", "percent"):
                    end += 1
                yield Gap(start, end, "year" if re.fullmatch(r"(1\d|20)\d\ds?", bare[start]) else "number")
            start = end

    def phrases(self, random: Random) -> Iterator[Gap]:
        """What follows a determiner or a preposition is most often a noun phrase."""
        bare = self.bare
        for start in range(1, len(bare)):
            if bare[start - 1].lower() in OPENERS and bare[start] and bare[start].lower() not in FUNCTION_WORDS:
                end = self._end_of_phrase(start + 1)
                if self._goes_on(end) and bare[end] in ("and", "of") and end + 1 < len(bare) and random.random() < 0.6:
                    end = self._end_of_phrase(end + 2)
                is_verb = bare[start - 1] == "to" and end == start + 1
                if end - start <= PHRASE_WORDS and bare[end - 1] not in FUNCTION_WORDS and not is_verb:
                    yield Gap(start, end, "phrase")

    def ask(self, gap: Gap, random: Random) -> tuple[str, list[str]]:
        """A question word, and some words from each side of the gap, in either order."""
        before = self._clues(max(0, gap.start - random.randint(3, 10)), gap.start)
        ends_clause = self.written[gap.end - 1][-1] in ".;"
        after = [] if ends_clause else self._clues(gap.end, gap.end + random.randint(3, 10))
        while before and before[-1] in DETERMINERS:
            before.pop()
        opening = self._question_word(gap, before[-1] if before else "", random)
        if opening not in ("What", "Who") and before and before[-1] in ("in", "at", "on"):
            before.pop()
        if len(before) >= 4 and random.random() < 0.4:
            after = after[: random.randint(0, 3)]
        elif len(after) >= 4 and random.random() < 0.5:
            before = []
        while after and after[-1] in FUNCTION_WORDS:
            after.pop()
        if gap.kind == "number" or len(before) < 3 or random.random() < 0.3:
            return opening, after + before
        return opening, [random.choice(["did", "was", "is"]), *before, *after]

    def _question_word(self, gap: Gap, preposition: str, random: Random) -> str:
        match gap.kind:
            case "year":
                return random.choice(["When", "In what year"])
            case "number":
                return "How much" if re.search("[$%£€]", self.written[gap.start]) else "How many"
            case "name":
                return "Where" if preposition in ("in", "at") else random.choice(["Who", "What"])
            case "phrase":
                return "What"

    def _clues(self, start: int, end: int) -> list[str]:
        return [word.lower() if word.lower() in FUNCTION_WORDS else word for word in self.bare[start:end] if word]

    def _end_of_phrase(self, end: int) -> int:
        bare = self.bare
        while self._goes_on(end) and (
            bare[end - 1] in FUNCTION_WORDS or not (bare[end] in FUNCTION_WORDS or bare[end].endswith("ed"))
        ):
            end += 1
        return end

    def _goes_on(self, at: int) -> bool:
        """Whether there is a word here, with no mark before it."""
        return at < len(self.written) and self.written[at - 1][-1] not in MARKS and self.written[at][0] not in MARKS

    def _is_capital(self, at: int) -> bool:
        return at < len(self.bare) and self.bare[at][:1].isupper()
