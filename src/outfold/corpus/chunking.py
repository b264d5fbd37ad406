"""Cut a text into passages of whole sentences. Only white space and invisible characters are changed."""

import math
import string
from collections.abc import Iterator
from itertools import accumulate, pairwise

import regex

from outfold.text import UNSPACED, sentence_breaks, word_count

CHARACTERS_PER_WORD = 12  # text with few spaces is measured by its length instead
SHORT_PARAGRAPH_WORDS = 12
WRAPPED_LINE_CHARACTERS = range(45, 161)

_PUNCTUATION = string.punctuation.encode()
_INVISIBLE = regex.compile("\x1b\\[[0-9;]*m|[\x00-\x08\x0e-\x1b\x7f\u00ad\ufeff]")
_SURROGATE = regex.compile("[\ud800-\udfff]")
_OWN_LINE = regex.compile(r"[-*+•◦▪] |\d{1,3}[.)] |#{1,6} |\||.* \| ")  # list items, headings and table rows
_UNSPACED_JOIN = regex.compile(f"[{UNSPACED}，。、；：]{{2}}")
_UNSPACED_START = regex.compile(f"[{UNSPACED}]")
_FINISHED = regex.compile(r"(?![?？؟])\p{Sentence_Terminal}\W*$")  # a question goes with its answer
_WORD = regex.compile(rf"[{UNSPACED}]\p{{M}}{{0,4}}[，。、]?\s?|[^\s{UNSPACED}]{{1,24}}\s?|\s")


def clean(text: str) -> str:
    """Drop colour codes, control characters and byte-order marks. Replace half characters, which JSON can hold."""
    if text.isprintable():
        return text
    return _SURROGATE.sub("\ufffd", _INVISIBLE.sub("", text))


def chunk(text: str, words: int) -> Iterator[str]:
    """Passages of about `words` words. None has more than twice that, or 24 times that in characters."""
    for paragraph in _join_short(_paragraphs(clean(text)), min(SHORT_PARAGRAPH_WORDS, words // 2)):
        if _size(paragraph) <= words:
            yield paragraph
            continue
        bounds = [0, *sentence_breaks(paragraph), len(paragraph)]
        pieces = [piece for start, end in pairwise(bounds) for piece in _split_long(paragraph[start:end], words)]
        for start, end in pairwise(_even_cuts([_size(piece) for piece in pieces], words)):
            if passage := "".join(pieces[start:end]).strip():
                yield passage


def _size(text: str) -> float:
    # The same count as word_count's, several times faster.
    words = len(text.encode().translate(None, _PUNCTUATION).split()) if text.isascii() else word_count(text)
    return max(words, len(text) / CHARACTERS_PER_WORD)


def _paragraphs(text: str) -> Iterator[str]:
    """Paragraphs end at an empty line, or after a line too long to have been wrapped. Wrapped lines are rejoined."""
    parts: list[str] = []
    previous = ""
    for raw in text.splitlines():
        line = " ".join(raw.split())
        if parts and (not line or (len(previous) >= WRAPPED_LINE_CHARACTERS.stop and not line[0].islower())):
            yield "".join(parts)
            parts = []
        if line:
            parts += [_line_joint(previous, line), line] if parts else [line]
        previous = line
    if parts:
        yield "".join(parts)


def _line_joint(previous: str, line: str) -> str:
    if _OWN_LINE.match(line):
        return "\n"
    if _UNSPACED_JOIN.match(previous[-1] + line[0]):
        return "" if 2 * len(previous) >= WRAPPED_LINE_CHARACTERS.start else "\n"
    return " " if line[0].islower() or len(previous) in WRAPPED_LINE_CHARACTERS else "\n"


def _join_short(paragraphs: Iterator[str], short: int) -> Iterator[str]:
    """A heading or short paragraph goes with what follows. One that ends a section goes with what came before."""
    complete: list[str] = []
    waiting: list[str] = []
    for paragraph in paragraphs:
        is_heading = _is_heading(paragraph, short)
        if is_heading and complete and waiting and not _is_heading(waiting[0], short):
            complete += waiting
            waiting = []
        waiting.append(paragraph)
        if not is_heading and sum(map(_size, waiting)) >= short:
            if complete:
                yield "\n".join(complete)
            complete, waiting = waiting, []
    if complete or waiting:
        yield "\n".join(complete + waiting)


def _is_heading(paragraph: str, short: int) -> bool:
    return "\n" not in paragraph and not _FINISHED.search(paragraph[-5:]) and _size(paragraph) < 2 * short


def _split_long(sentence: str, words: int) -> list[str]:
    """Cut a sentence that no passage can hold into equal parts, between words where it has any."""
    if _size(sentence) <= 2 * words:
        return [sentence]
    atoms = _WORD.findall(sentence)
    ends = list(accumulate(0.5 if _UNSPACED_START.match(atom) else _size(atom) for atom in atoms))
    share = ends[-1] / math.ceil(ends[-1] / words)
    cuts = [0, *(i for i in range(1, len(atoms)) if (ends[i] - 1e-6) // share > (ends[i - 1] - 1e-6) // share)]
    parts = ["".join(atoms[start:end]) for start, end in pairwise([*cuts, len(atoms)])]
    return [piece for part in parts for piece in _halve_until_fits(part, words)]


def _halve_until_fits(text: str, words: int) -> list[str]:
    if _size(text) <= 2 * words:
        return [text]
    middle = len(text) // 2
    return _halve_until_fits(text[:middle], words) + _halve_until_fits(text[middle:], words)


def _even_cuts(sizes: list[float], words: int) -> list[int]:
    """Where to cut so that the squared distances from a target length are least, which leaves no tiny tail."""
    if sum(sizes) <= words:
        return [0, len(sizes)]
    target = 0.85 * words  # a text is then cut once it passes 1.2 times `words`
    costs, starts = [0.0], [0]
    for end in range(1, len(sizes) + 1):
        options: list[tuple[float, int]] = []
        size = 0.0
        for start in reversed(range(end)):
            size += sizes[start]
            if options and size > 2 * words:
                break
            options.append((costs[start] + (size - target) ** 2, start))
        cost, start = min(options)
        costs.append(cost)
        starts.append(start)
    cuts = [len(sizes)]
    while cuts[-1]:
        cuts.append(starts[cuts[-1]])
    return cuts[::-1]
