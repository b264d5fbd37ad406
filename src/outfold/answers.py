"""Two notions of "the same answer".

Reported metrics use SQuAD's normalisation, so they compare with published figures. Rewards, MSV and the audit use
`same_answer`, which is stricter: it keeps 3.14 from 314, -5 from 5 and C++ from C.
"""

import string
import unicodedata
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache

import regex

from outfold.text import UNSPACED

_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)
_ARTICLES = regex.compile(r"\b(a|an|the)\b")
_F1_TOKEN = regex.compile(rf"[{UNSPACED}]|[^\s{UNSPACED}]+")
_DASHES = str.maketrans(dict.fromkeys("−‐‑‒–﹣", "-"))
_THOUSANDS = regex.compile(r"(?<![\d.,])\d{1,3}(?:,\d{3})+(?![\d]|,\d)")
_LETTER = rf"[[\p{{L}}\p{{M}}\p{{N}}]--[{UNSPACED}]]"
_WORD = regex.compile(
    rf"""(?:(?<!{_LETTER})-?\.?(?=\d))?    # the sign of a number, but not the dash of a range
         {_LETTER}+(?:(?<=\d)[.,:/](?=\d){_LETTER}+)*
         (?:(?<=\p{{L}})[+\#]+(?!{_LETTER}))?   # C++, C#
       | [[{UNSPACED}]&&[\p{{L}}\p{{M}}\p{{N}}]] | [\p{{Sc}}%<>≤≥]""",
    regex.VERBOSE | regex.V1,
)
_INITIALS = regex.compile(r"(?<=\b\p{L})\.(?=\p{L}\b)")


def squad_normalise(text: str) -> str:
    return " ".join(_ARTICLES.sub(" ", text.lower().translate(_NO_PUNCTUATION)).split())


def _comparable(prediction: str, answer: str) -> tuple[str, str, bool]:
    """Both normalised; but where that would empty the answer ("A", "The The"), both lower-cased and whole."""
    if normalised := squad_normalise(answer):
        return squad_normalise(prediction), normalised, False
    return prediction.lower().strip(), answer.lower().strip(), True


def exact_match(prediction: str, answers: Sequence[str]) -> float:
    pairs = (_comparable(prediction, answer) for answer in answers)
    return float(any(gold and predicted == gold for predicted, gold, _ in pairs))


def cover_match(prediction: str, answers: Sequence[str]) -> float:
    pairs = (_comparable(prediction, answer) for answer in answers)
    return float(any(gold and (gold == predicted if whole else gold in predicted) for predicted, gold, whole in pairs))


def f1(prediction: str, answers: Sequence[str]) -> float:
    best = 0.0
    for predicted, gold, whole in (_comparable(prediction, answer) for answer in answers):
        ours, theirs = (Counter([text] if whole else _F1_TOKEN.findall(text)) for text in (predicted, gold))
        if gold and (common := (ours & theirs).total()):
            best = max(best, 2 * common / (ours.total() + theirs.total()))
    return best


@lru_cache(maxsize=4096)
def words(text: str) -> tuple[str, ...]:
    """The words that strict matching compares. Scripts without spaces give one for each character."""
    text = unicodedata.normalize("NFKC", text).casefold().translate(_DASHES)
    text = _THOUSANDS.sub(lambda number: number[0].replace(",", ""), _INITIALS.sub("", text))
    return tuple(_WORD.findall(text))


def answer_key(text: str) -> tuple[str, ...]:
    """Equal for the same answer, and empty for no answer. A leading article is dropped; "vitamin A" keeps its A."""
    found = words(text)
    leads_with_article = len(found) > 1 and text.lower().split()[0] in ("a", "an", "the")
    return found[1:] if leads_with_article else found


def same_answer(first: str, second: str) -> bool:
    return bool(answer_key(first)) and answer_key(first) == answer_key(second)


def contains(text: str, answer: str) -> bool:
    """Whether `answer` occurs in `text` as whole words."""
    key = answer_key(answer)
    return bool(key) and f"\0{chr(0).join(key)}\0" in f"\0{chr(0).join(words(text))}\0"


def compatible(first: str, second: str) -> bool:
    return contains(first, second) or contains(second, first)
