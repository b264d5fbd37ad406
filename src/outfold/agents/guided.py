"""Guided decoding: the same protocol, with every turn constrained to a valid action.

A query is made of tokens that the agent has been shown. An answer is yes, no, or whole words quoted from the
evidence. A proposer quotes its label first, and then words a question for it. The grammar is a generator that yields
the allowed tokens and is sent the one chosen.
"""

from collections.abc import Generator, Sequence
from typing import NamedTuple, TypeVar

from outfold.agents import wording
from outfold.agents.chat import Chat, Quotable
from outfold.agents.episode import Action, Episode, Propose, Solve
from outfold.engine.trace import Choice

QUERY_TOKENS, QUESTION_TOKENS, ANSWER_TOKENS = 48, 48, 24
TAG_TOKENS = 32  # ample for the tags of one turn
# A solver explores where its answer starts, or it would seldom find a label that it did not expect. A proposer
# explores where its label starts, and is careful after that.
SOLVER_START, PROPOSER_START, PROPOSER_REST = 2.0, 0.8, 0.3

Value = TypeVar("Value")
Grammar = Generator[Choice, int, Value]


class Quote(NamedTuple):
    text: Quotable
    start: int
    end: int

    @property
    def ids(self) -> tuple[int, ...]:
        return self.text.ids[self.start : self.end]


class GuidedTurn:
    exhausted = False

    def __init__(self, chat: Chat, episode: Episode, *, may_search: bool, taught: bool = False) -> None:
        """A `taught` turn is written from an example: at temperature 1, and with its question in any words."""
        self.chat, self.episode, self.taught = chat, episode, taught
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
                self._expected = [*asked[:QUERY_TOKENS], self.chat.markup("</search>")[0]]
            return Action(query=(yield from self._line(Choice(shown), "</search>", QUERY_TOKENS)))
        temperatures = (SOLVER_START, 1.0) if isinstance(task, Solve) else (PROPOSER_START, PROPOSER_REST)
        quote = yield from self._quote(*((1.0, 1.0) if self.taught else temperatures))
        answer = self.chat.decode(quote.ids).strip()
        if isinstance(task, Solve):
            return Action(answer=answer)
        yield from self._one_of(["<question>"])
        any_words = Choice(frozenset(), prose=True)
        question = (
            yield from self._line(any_words, "</question>", QUESTION_TOKENS) if self.taught else self._question(quote)
        )
        return Action(answer=answer, question=question)

    def _one_of(self, options: list[str], skip: int = 0) -> Grammar[str]:
        spelled = {self.chat.markup(option)[skip:]: option for option in options}
        return spelled[(yield from _one_sequence(list(spelled), 1.0))]

    def _line(self, content: Choice, closing: str, limit: int) -> Grammar[str]:
        close = frozenset(self.chat.markup(closing)[:1])
        opening, going_on = Choice(content.ids - close, content.prose), Choice(content.ids | close, content.prose)
        written: list[int] = []
        while (
            token := (yield Choice(close) if len(written) == limit else going_on if written else opening)
        ) not in close:
            written.append(token)
        yield from self._one_of([closing], skip=1)
        return self.chat.decode(written).strip()

    def _quote(self, start_temperature: float, temperature: float) -> Grammar[Quote]:
        close = self.chat.markup("</answer>")[0]
        # Each place is a text and the index of its next token.
        places = [(text, start) for text in self._answer_texts() for start in sorted(text.starts)]
        for length in range(ANSWER_TOKENS + 1):
            whole = [Quote(text, at - length, at) for text, at in places if length and at - 1 in text.ends]
            places = [(text, at) for text, at in places if self._can_end(text, at, ANSWER_TOKENS - length)]
            allowed = frozenset([text.ids[at] for text, at in places] + [close] * bool(whole))
            if (token := (yield Choice(allowed, temperature=temperature if length else start_temperature))) == close:
                break
            places = [(text, at + 1) for text, at in places if text.ids[at] == token]
        yield from self._one_of(["</answer>"], skip=1)
        return whole[0]

    def _can_end(self, text: Quotable, at: int, room: int) -> bool:
        """Whether a quote that goes on at `at` can reach the end of a word within `room` tokens."""
        close = self.chat.markup("</answer>")[0]
        for index in range(at, min(at + room, len(text.ids))):
            if text.ids[index] == close:
                return False
            if index in text.ends:
                return True
        return False

    def _question(self, label: Quote) -> Grammar[str]:
        chat, ids = self.chat, label.text.ids
        frame = wording.frame(chat.decode(ids[: label.start]), chat.decode(ids[label.end :]))
        forms, end = [self._spellings(word) for word in frame.words], chat.text("?")
        openers = {chat.text(f" {word}"): followers for word, followers in wording.OPENERS.items()}
        opener = yield from _one_sequence(list(openers), PROPOSER_REST)
        verbs = [chat.text(f" {word}") for word in wording.VERBS]
        written, leads = list(opener), [chat.text(f" {word}") for word in openers[opener]] + verbs
        # The next word may be any of the frame's at `places`. There are several while a repeated word leaves it open.
        places, reached = set(range(frame.starts)), 0
        while True:
            room = QUESTION_TOKENS - len(written) - len(end)
            options = [form for at in sorted(places) if at < len(forms) for form in forms[at] if len(form) <= room]
            may_end = not options or reached >= frame.least_end
            written += (form := (yield from _one_sequence(leads + options + [end] * may_end, PROPOSER_REST)))
            if form == end:
                break
            if form in leads:
                leads = [] if form in verbs else verbs
                continue
            passed = [at + 1 for at in places if at < len(forms) and form in forms[at]]
            places, reached, leads = {at + skipped for at in passed for skipped in (0, 1)}, max(passed), []
        yield from self._one_of(["</question>"])
        return chat.decode(written).strip()

    def _spellings(self, word: str) -> list[tuple[int, ...]]:
        """A guessed form counts if the vocabulary has it whole, which is a sign that it is a word."""
        given, *guessed = map(self.chat.text, wording.spellings(word))
        return [given, *(form for form in guessed if len(form) == 1)]


def _one_sequence(options: list[tuple[int, ...]], temperature: float) -> Grammar[tuple[int, ...]]:
    """One of several token sequences. Of two where one begins the other, only the shorter can be chosen."""
    chosen: tuple[int, ...] = ()
    while chosen not in options:
        chosen += ((yield Choice(frozenset(option[len(chosen)] for option in options), temperature=temperature)),)
        options = [option for option in options if option[: len(chosen)] == chosen]
    return chosen
