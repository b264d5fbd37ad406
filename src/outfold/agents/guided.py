"""Guided decoding: the same protocol, with every turn constrained to a valid action.

A query is made of tokens that the agent has been shown. An answer is yes, no, or whole words quoted from the
evidence. A proposer quotes its label first, and then words a question for it. The grammar is a generator that yields
the allowed tokens and is sent the one chosen.
"""

from collections.abc import Generator
from typing import NamedTuple

from outfold.agents.chat import Chat, Quotable
from outfold.agents.episode import Action, Episode, Propose, Solve
from outfold.engine.trace import Choice

LINE_TOKENS, ANSWER_TOKENS = 48, 24  # a line is a query or a question
TAG_TOKENS = 32  # ample for the tags of one turn

type Grammar[Value] = Generator[Choice, int, Value]


class Temperatures(NamedTuple):
    start: float  # of an answer's first token
    rest: float


# A searching solver explores where its answer starts, or it would seldom find a label that it did not expect. A
# proposer is careful once its label has begun.
SEARCHING, PROPOSING, PLAIN = Temperatures(2.0, 1.0), Temperatures(1.0, 0.5), Temperatures(1.0, 1.0)


class GuidedTurn:
    exhausted = False

    def __init__(self, chat: Chat, episode: Episode, limit: int, *, may_search: bool, taught: bool = False) -> None:
        """`limit` caps a query or question. A `taught` turn is written from an example, at temperature 1."""
        self.chat, self.episode, self.taught = chat, episode, taught
        self._line_tokens = LINE_TOKENS if taught else min(limit, LINE_TOKENS)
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
            return self.chat.element("search", self.chat.text(f" {action.query}"))
        quote = self._find(action.answer or "")
        if quote is None:
            return None
        question = (
            [] if action.question is None else self.chat.element("question", self.chat.text(f" {action.question}"))
        )
        return self.chat.element("answer", quote) + question

    def _find(self, answer: str) -> tuple[int, ...] | None:
        for text in self._answer_texts():
            for start in sorted(text.starts):
                if answer.startswith(self.chat.piece(text.ids[start]).strip().strip("\ufffd")):
                    for end in range(start, min(start + ANSWER_TOKENS, len(text.ids))):
                        if end in text.ends and self.chat.decode(text.ids[start : end + 1]).strip() == answer:
                            return text.ids[start : end + 1]
        return None

    def _answer_texts(self) -> list[Quotable]:
        episode, verdicts = self.episode, [self.chat.quotable(" yes"), self.chat.quotable(" no")]
        if isinstance(episode.task, Solve):
            return [*episode.texts, *episode.titles, *verdicts]
        quotable = [text for text in episode.texts if any(self._can_end(text, at, ANSWER_TOKENS) for at in text.starts)]
        return quotable[1:] or quotable or verdicts  # a chain ends in what its searches found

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
            shown = frozenset(asked).union(*(text.ids for text in self.episode.texts + self.episode.titles))
            if not searches and asked:
                self._expected = [*asked[: self._line_tokens], self.chat.markup("</search>")[0]]
            return Action(query=(yield from self._line(Choice(shown), "</search>")))
        heat = PROPOSING if isinstance(task, Propose) else PLAIN if task.reading else SEARCHING
        heat = PLAIN if self.taught else heat
        answer = yield from self._quote(heat)
        if isinstance(task, Solve):
            return Action(answer=answer)
        yield from self._one_of(["<question>"])
        any_words = Choice(frozenset(), prose=True, temperature=heat.rest)
        return Action(answer=answer, question=(yield from self._line(any_words, "</question>")))

    def _one_of(self, options: list[str], skip: int = 0) -> Grammar[str]:
        spelled = {self.chat.markup(option)[skip:]: option for option in options}
        chosen: tuple[int, ...] = ()
        while chosen not in spelled:
            chosen += ((yield Choice(frozenset(ids[len(chosen)] for ids in spelled if ids[: len(chosen)] == chosen))),)
        return spelled[chosen]

    def _line(self, content: Choice, closing: str) -> Grammar[str]:
        close = frozenset(self.chat.markup(closing)[:1])
        opening, going_on = content._replace(ids=content.ids - close), content._replace(ids=content.ids | close)
        written: list[int] = []
        choice = opening
        while (token := (yield choice)) not in close:
            written.append(token)
            choice = going_on if len(written) < self._line_tokens else Choice(close)
        yield from self._one_of([closing], skip=1)
        return self.chat.decode(written).strip()

    def _quote(self, heat: Temperatures) -> Grammar[str]:
        close, quoted = self.chat.markup("</answer>")[0], list[int]()
        # Each place is a text and the index of its next token.
        places = [(text, start) for text in self._answer_texts() for start in text.starts]
        while True:
            whole = bool(quoted) and any(at - 1 in text.ends for text, at in places)
            places = [(text, at) for text, at in places if self._can_end(text, at, ANSWER_TOKENS - len(quoted))]
            allowed = frozenset([text.ids[at] for text, at in places] + [close] * whole)
            if (token := (yield Choice(allowed, temperature=heat.rest if quoted else heat.start))) == close:
                break
            quoted.append(token)
            places = [(text, at + 1) for text, at in places if text.ids[at] == token]
        yield from self._one_of(["</answer>"], skip=1)
        return self.chat.decode(quoted).strip()

    def _can_end(self, text: Quotable, at: int, room: int) -> bool:
        """Whether a quote that goes on at `at` can reach the end of a word within `room` tokens."""
        close = self.chat.markup("</answer>")[0]
        for index in range(at, min(at + room, len(text.ids))):
            if text.ids[index] == close:
                return False
            if index in text.ends:
                return True
        return False
