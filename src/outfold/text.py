"""Sentences and words, in any script."""

from collections.abc import Iterator
from itertools import pairwise

import regex

# Plain ranges, so that both `re` and `regex` accept it inside a character class. Korean has spaces and is not here.
UNSPACED = (
    "\u0e00-\u0eff"  # Thai, Lao
    "\u1000-\u109f\u1780-\u17ff"  # Burmese, Khmer
    "\u3005-\u3007\u3041-\u30fa\u30fc-\u30ff\u31f0-\u31ff\uff66-\uff9f"  # kana and iteration marks
    "\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\U00020000-\U000323af"  # Han
)

_UNSPACED_LETTER = regex.compile(rf"[{UNSPACED}](?<!\p{{M}})")
_SPACED_WORD = regex.compile(rf"[\p{{L}}\p{{N}}](?<![{UNSPACED}])[^\s{UNSPACED}]*")
_CLOSERS = r"""["'\p{Pe}\p{Pf}]*+"""
_POSSIBLE_END = regex.compile(
    rf"(?P<certain>[。！？｡።။។]++{_CLOSERS}|(?<=[{UNSPACED}])[!?．]++{_CLOSERS})\s*+"
    rf"|(?P<stop>[\p{{Sentence_Terminal}}…]++)(*SKIP){_CLOSERS}(?:\[\d{{1,3}}\])*+\s++"
    r"|\n\s*+"
)
_CONTINUES = regex.compile(r"""["'\p{Ps}\p{Pi}]{0,3}\p{Ll}|[,;:.]""")
_LAST_WORD = regex.compile(r"(?r)[\p{L}\p{M}\p{N}.'’°]*+")
_NEXT_WORD = regex.compile(r"""["'\p{Ps}\p{Pi}]{0,3}(\w{1,20}\.?)""")
_INITIALS = regex.compile(r"\p{Lu}|[\p{Script=Arabic}\p{Script=Cyrillic}]|(?:\p{L}{1,2}\.)+\p{L}")

_NEVER_LAST = frozenset(
    regex.findall(
        r"\S+",
        "mr mrs ms dr prof st mt ft gen col lt sgt capt cmdr adm maj gov sen rep rev hon pres fr messrs mme mlle "
        "sra dra vs v cf e.g i.e viz approx ca c b d bzw z.b ул им проф св см",
    )
)
_SELDOM_LAST = frozenset(regex.findall(r"\S+", "inc ltd co corp bros jr sr etc al dept univ ave blvd assn"))
_BEFORE_NUMBER = frozenset(
    regex.findall(
        r"\S+", "no nos nr vol fig eq p pp ch sec art op est ext tel r jan feb mar apr jun jul aug sep sept oct nov dec"
    )
)
_OPENERS = frozenset(
    regex.findall(
        r"\S+",
        "The This That These Those There It Its He His She Her They Their We You In On At As After Before But "
        "However When While If For By Since Although Then Some Most Many A An",
    )
)


def word_count(text: str) -> int:
    """The number of words. In scripts written without spaces, two characters make a word."""
    return len(_SPACED_WORD.findall(text)) + (len(_UNSPACED_LETTER.findall(text)) + 1) // 2


def sentences(text: str) -> list[str]:
    """Split `text` into sentences, losing only the space between them.

    A line break also ends a sentence, as after a heading or a list item, unless the next line goes on in lower case.
    """
    pieces = (text[start:end].strip() for start, end in pairwise([0, *sentence_breaks(text), len(text)]))
    return [piece for piece in pieces if piece]


def sentence_breaks(text: str) -> Iterator[int]:
    """The offset at which each sentence after the first begins."""
    for match in _POSSIBLE_END.finditer(text):
        if match.end() < len(text) and _ends_sentence(text, match):
            yield match.end()


def _ends_sentence(text: str, match: regex.Match[str]) -> bool:
    line_breaks = match[0].count("\n")
    if match["certain"] or line_breaks > 1:
        return True
    if _CONTINUES.match(text, match.end()):
        return False
    return line_breaks == 1 or match["stop"] != "." or not _is_abbreviation(text, match.start(), match.end())


def _is_abbreviation(text: str, stop: int, following: int) -> bool:
    """Whether the full stop at `stop` belongs to the word before it, and the sentence goes on at `following`."""
    before = _LAST_WORD.match(text, max(0, stop - 20), stop)
    word = before[0] if before else ""
    after = _NEXT_WORD.match(text, following)
    next_word = after[1] if after else ""
    if word.isdigit():
        start = stop - len(word)
        return len(word) <= 2 and (start == 0 or text[start - 1] == "\n")  # the number of a list item
    if _INITIALS.fullmatch(word) and word not in _NEVER_LAST:
        return next_word not in _OPENERS
    if word.lower() in _SELDOM_LAST:
        return next_word not in _OPENERS
    if word.lower() in _BEFORE_NUMBER:
        return next_word[:1].isdigit()
    return word.lower() in _NEVER_LAST and not word.isupper()
