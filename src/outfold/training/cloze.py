"""Questions made by rule: hide a phrase of a sentence, and ask for it with the words that remain."""

from random import Random

import regex

from outfold.answers import contains
from outfold.text import UNSPACED, word_count

_WORD = regex.compile(rf"[{UNSPACED}]{{1,2}}|[^\s{UNSPACED}]+")
_PHRASES = (
    (regex.compile(r"\b(?:1\d|20)\d\d\b(?![.,]\d)"), ("When", "In what year")),
    (regex.compile(r"(?<!\S)\d{1,3}(?:[.,]\d+)*(?= )"), ("How many",)),
    (regex.compile(r"(?<=\S )\p{Lu}[\p{L}\p{M}]+(?: (?:of )?\p{Lu}[\p{L}\p{M}]+){0,3}"), ("Who", "What", "Which")),
    (regex.compile(r"(?<= )\p{L}[\p{L}\p{M}]{3,}(?: \p{L}[\p{L}\p{M}]{3,}){0,2}(?=[,.;،]| \w{1,3} )"), ("What",)),
    (regex.compile(rf"[{UNSPACED}]{{2,4}}(?![{UNSPACED}])"), ("What",)),
)
CONTEXT_WORDS, KEEP = 7, 0.85


def cloze(sentence: str, random: Random) -> tuple[str, str] | None:
    """A question and its answer, or None if the sentence offers none."""
    kinds = [(found, asks) for pattern, asks in _PHRASES if (found := list(pattern.finditer(sentence)))]
    if not kinds or word_count(sentence) < 6:
        return None
    found, asks = random.choice(kinds)
    phrase = random.choice(found)
    before = _WORD.findall(sentence[: phrase.start()])[-CONTEXT_WORDS:]
    after = _WORD.findall(sentence[phrase.end() :])[:CONTEXT_WORDS]
    # Reordered and thinned out, as a person's question would be, so that copying the next word does not answer it.
    kept = [word for word in (word.strip(",.;:()\"") for word in after + before) if word and random.random() < KEEP]
    question = regex.sub(rf"(?<=[{UNSPACED}]) (?=[{UNSPACED}])", "", f"{random.choice(asks)} {' '.join(kept)}?")
    return None if contains(question, phrase[0]) else (question, phrase[0])
