"""Guided decoding: the same protocol, with every turn constrained to a valid action.

A query is made of tokens that the agent has been shown. An answer is yes, no, or whole words quoted from the
evidence. The grammar is a generator that yields the allowed tokens and is sent the one chosen.
"""

from collections.abc import Generator, Sequence
from typing import TypeVar

from outfold.agents.chat import Chat, Quotable
from outfold.agents.episode import Action, Episode, Propose, Solve
from outfold.engine.trace import Choice

QUERY_TOKENS, QUESTION_TOKENS, ANSWER_TOKENS = 48, 48, 24
TAG_TOKENS = 32  # ample for the tags of one turn

Value = TypeVar("Value")
Grammar = Generator[Choice, int, Value]


class GuidedTurn:
    exhausted = False

    def __init__(self, chat: Chat, episode: Episode, *, may_search: bool) -> None:
        self.chat, self.episode = chat, episode
        self.action, self.done = Action(), False
        self._expected: list[int] = []
        self._grammar = self._turn(may_search)
        self.choice: Choice | None = next(self._grammar)

    def advance(self, token: int) -> None:
        self._expected = self._expected[1:] if self._expected[:1] == [token] else []
        try:
            self.choice = self._grammar.send(token)
        except StopIteration as finished:
            self.action, self.done = finished.value, True

    def draft(self) -> list[int]:
        return self._expected

    def spell(self, action: Action) -> list[int] | None:
        """The ids that write `action`, for teaching it. None if its answer cannot be quoted."""
        if action.query is not None:
            return self._element("search", self.chat.text(f" {action.query}"))
        quote = self._find(action.answer or "")
        if quote is None:
            return None
        question = [] if action.question is None else self._element("question", self.chat.text(f" {action.question}"))
        return self._element("answer", quote) + question

    def _element(self, tag: str, content: Sequence[int]) -> list[int]:
        return [*self.chat.markup(f"<{tag}>"), *content, *self.chat.markup(f"</{tag}>")]

    def _find(self, answer: str) -> tuple[int, ...] | None:
        for text in self._answer_texts():
            for start in sorted(text.starts):
                if answer.startswith(self.chat.piece(text.ids[start]).strip().strip("\ufffd")):
                    for end in range(start, min(start + ANSWER_TOKENS, len(text.ids))):
                        if end in text.ends and self.chat.decode(text.ids[start : end + 1]).strip() == answer:
                            return text.ids[start : end + 1]
        return None

    def _answer_texts(self) -> list[Quotable]:
        return [*self.episode.quotables, self.chat.quotable(" yes"), self.chat.quotable(" no")]

    def _turn(self, may_search: bool) -> Grammar[Action]:
        task, searches = self.episode.task, len(self.episode.searches)
        if isinstance(task, Propose):
            tags = ["search" if may_search and searches < task.hops - 1 else "answer"]
        elif may_search:
            tags = ["search", "answer"] if searches else ["search"]
        else:
            tags = ["answer"]
        if (yield from self._one_of([f"<{tag}>" for tag in tags])) == "<search>":
            asked = self.chat.text(f" {task.question}") if isinstance(task, Solve) else ()
            shown = frozenset(asked).union(*(text.ids for text in self.episode.quotables))
            if not searches and asked:
                self._expected = [*asked[:QUERY_TOKENS], self.chat.markup("</search>")[0]]
            return Action(query=(yield from self._line(Choice(shown), "</search>", QUERY_TOKENS)))
        answer = yield from self._quote("</answer>")
        if isinstance(task, Solve):
            return Action(answer=answer)
        yield from self._one_of(["<question>"])
        question = yield from self._line(Choice(frozenset(), prose=True), "</question>", QUESTION_TOKENS)
        return Action(answer=answer, question=question)

    def _one_of(self, options: list[str], skip: int = 0) -> Grammar[str]:
        position = skip
        while len(options) > 1 or position < len(self.chat.markup(options[0])):
            token = yield Choice(frozenset(self.chat.markup(option)[position] for option in options))
            options = [option for option in options if self.chat.markup(option)[position] == token]
            position += 1
        return options[0]

    def _line(self, content: Choice, closing: str, limit: int) -> Grammar[str]:
        close = frozenset(self.chat.markup(closing)[:1])
        opening, going_on = Choice(content.ids - close, content.prose), Choice(content.ids | close, content.prose)
        written: list[int] = []
        while (token := (yield Choice(close) if len(written) == limit else going_on if written else opening)) not in close:
            written.append(token)
        yield from self._one_of([closing], skip=1)
        return self.chat.decode(written).strip()

    def _quote(self, closing: str) -> Grammar[str]:
        close = self.chat.markup(closing)[0]
        # Each place is a text and the index of its next token.
        places = [(text, start) for text in self._answer_texts() for start in text.starts]
        written: list[int] = []
        while True:
            may_close = bool(written) and any(at - 1 in text.ends for text, at in places)
            places = [(text, at) for text, at in places if _can_end(text, at, ANSWER_TOKENS - len(written), close)]
            token = yield Choice(frozenset([text.ids[at] for text, at in places] + [close] * may_close))
            if token == close:
                break
            written.append(token)
            places = [(text, at + 1) for text, at in places if text.ids[at] == token]
        yield from self._one_of([closing], skip=1)
        return self.chat.decode(written).strip()


def _can_end(text: Quotable, at: int, room: int, close: int) -> bool:
    """Whether a quote that goes on at `at` can reach the end of a word within `room` tokens."""
    for index in range(at, min(at + room, len(text.ids))):
        if text.ids[index] == close:
            return False
        if index in text.ends:
            return True
    return False
