"""Turns text into token ids inside a model's own chat template.

The template is rendered once around markers, and episodes are built by joining ids. So ids only ever grow, whatever
the template would do to earlier turns, and users' text never passes through it.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import regex

from outfold.text import UNSPACED

_FIRST, _REPLY, _SECOND = "@first@", "@reply@", "@second@"
_TAG = r"</?(?:think|search|information|answer|question)>"
_LETTER = rf"[[\p{{L}}\p{{M}}\p{{N}}]--[{UNSPACED}]]"
_WORD = regex.compile(
    rf"(?:(?<!\S)[-−](?=\d))?\p{{Sc}}?{_LETTER}+(?:(?<=\d)[.,:](?=\d){_LETTER}+)*(?:%|[+#]+(?!{_LETTER}))?"
    rf"|[{UNSPACED}]\p{{M}}*",
    regex.V1,
)


@dataclass(frozen=True)
class Quotable:
    """Tokenised text, with the tokens at which a span of whole words may start and those after which it may end."""

    ids: tuple[int, ...]
    text: str
    offsets: list[tuple[int, int]]  # of every token of the text, also those cut from `ids`

    @property
    def starts(self) -> frozenset[int]:
        return self._bounds[0]

    @property
    def ends(self) -> frozenset[int]:
        return self._bounds[1]

    @cached_property
    def _bounds(self) -> tuple[frozenset[int], frozenset[int]]:
        """Only guided decoding asks for them."""
        offsets, inside, in_word = self.offsets, bytearray(len(self.text) + 1), bytearray(len(self.text) + 1)
        for word in _WORD.finditer(self.text):
            in_word[word.start() : word.end()] = b"\1" * len(word[0])
            inside[word.start() + 1 : word.end()] = b"\1" * (len(word[0]) - 1)
        starts, ends = set(), set()
        for index, (start, end) in enumerate(offsets[: len(self.ids)]):
            # The byte tokens of one character overlap in their offsets, and cannot be parted.
            opens = index == 0 or offsets[index - 1][1] <= start
            closes = index + 1 == len(offsets) or offsets[index + 1][0] >= end
            if any(in_word[start:end]):
                if opens and not inside[start]:
                    starts.add(index)
                if closes and not inside[end]:
                    ends.add(index)
        return frozenset(starts), frozenset(ends)


class Chat:
    def __init__(self, tokenizer: Any, end_tokens: frozenset[int], *, thinking: bool) -> None:
        self.tokenizer, self.end_tokens = tokenizer, end_tokens
        self.markup = lru_cache(maxsize=256)(self._markup)
        added = tokenizer.added_tokens_decoder.values()
        controls = [token.content for token in added if token.special or re.fullmatch(r"[<\[].+[>\]]", token.content)]
        self._reserved = re.compile("|".join([_TAG, *(re.escape(text) for text in controls if len(text) > 1)]))
        if tokenizer.chat_template:
            turns = zip(("user", "assistant", "user"), (_FIRST, _REPLY, _SECOND), strict=True)
            messages = [{"role": role, "content": content} for role, content in turns]
            opening, later = (
                tokenizer.apply_chat_template(
                    shown, tokenize=False, add_generation_prompt=True, enable_thinking=thinking
                )
                for shown in (messages[:1], messages)
            )
        else:
            opening = f"{tokenizer.bos_token or ''}User: {_FIRST}\nAssistant:"
            later = f"{_REPLY}\nUser: {_SECOND}\nAssistant:"
        before_user, _, before_reply = opening.partition(_FIRST)
        between = later.partition(_REPLY)[2].partition(_SECOND)[0]
        self.before_user, self.before_reply, self.after_reply = map(self.markup, (before_user, before_reply, between))
        self.opens_thought = before_reply.rstrip().endswith("<think>")
        self.quotable = lru_cache(maxsize=4096)(self._quotable)
        self.piece = lru_cache(maxsize=None)(lambda token: self.decode([token]))

    def _markup(self, text: str) -> tuple[int, ...]:
        """Ids of our own text, in which tags and control tokens keep their meaning."""
        return tuple(self.tokenizer.encode(text, add_special_tokens=False))

    def text(self, text: str) -> tuple[int, ...]:
        """Ids of anyone else's text."""
        return self.quotable(text).ids

    def element(self, tag: str, content: Sequence[int]) -> list[int]:
        return [*self.markup(f"<{tag}>"), *content, *self.markup(f"</{tag}>")]

    def decode(self, ids: Sequence[int]) -> str:
        return self.tokenizer.decode(list(ids), clean_up_tokenization_spaces=False)

    def _quotable(self, text: str, limit: int | None = None) -> Quotable:
        if limit is not None:
            text = text[: 32 * limit]  # more than the limit can hold, so a huge passage is not tokenised whole
        # A space after the first character leaves a tag or control token readable, and inert.
        text = self._reserved.sub(lambda found: f"{found[0][0]} {found[0][1:]}", text)
        encoded = self.tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        return Quotable(tuple(encoded["input_ids"][:limit]), text, encoded["offset_mapping"])
