"""The words that a guided proposer may build its question from.

Left to itself, a small model writes fluent questions that its label does not answer. So after an opening of its own
choice, it must follow the sentence that holds the label, across the gap that the label leaves. It chooses where to
join the sentence and where to leave it, and may skip or inflect single words.
"""

from dataclasses import dataclass

import regex

from outfold.text import UNSPACED, sentences

# An opening is a question word, then perhaps one of its followers, then perhaps a verb.
OPENERS = {"How": ("many", "much", "long"), "What": ("percentage",), "Who": (), "When": (), "Where": (), "Why": ()}
VERBS = ("is", "are", "was", "were", "do", "does", "did", "has", "can")
MOST_BEFORE, MOST_AFTER, LEAST_BEFORE, LEAST_WORDS = 16, 12, 5, 8

_WORD = regex.compile(
    rf"[{UNSPACED}]{{1,2}}|[[\w\p{{Sc}}]--[{UNSPACED}]](?:[^\s{UNSPACED}—()\[\]]*[[\w%]--[{UNSPACED}]])?", regex.V1
)
_ASIDE = regex.compile(r"\([^()]*\)|\[[^\[\]]*\]")
_ENDING = regex.compile(r"(?<=\p{Ll}{3})(?:ed|s)$")


@dataclass(frozen=True, slots=True)
class Frame:
    """The words around a label. A question joins them at one of the first `starts`, and goes on to `least_end`."""

    words: list[str]
    starts: int
    least_end: int


def frame(before: str, after: str) -> Frame:
    """`before` and `after` surround the label in its passage."""
    sentence = next(sentence for sentence in sentences(f"{before}\0{after}") if "\0" in sentence)
    left, _, right = sentence.rpartition("\0")
    earlier = _WORD.findall(_ASIDE.sub("", left).rpartition(";")[2])[-MOST_BEFORE:]
    later = _WORD.findall(_ASIDE.sub("", right).partition(";")[0])[:MOST_AFTER]
    if earlier[-1:] in (["the"], ["The"], ["a"], ["A"], ["an"], ["An"]):
        earlier.pop()
    clause_goes_on = bool(regex.match(r"\s*\w", right))
    wanted_after = max(LEAST_WORDS - min(len(earlier), LEAST_BEFORE) - 3 * (not clause_goes_on), 0)
    return Frame(earlier + later, max(len(earlier) - LEAST_BEFORE, 0) + 1, len(earlier) + min(wanted_after, len(later)))


def spellings(word: str) -> list[str]:
    """How a word may be written in a question, and then its guessed forms: "closed" may become "close"."""
    if regex.match(f"[{UNSPACED}]", word):
        return [word]
    stems = [word[:-1], word[: ending.start()]] if (ending := _ENDING.search(word)) else []
    return [f" {form}" for form in dict.fromkeys([word, word.lower(), *stems])]
