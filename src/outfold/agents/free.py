"""Free decoding: the model writes what it likes, and its turn ends at the first complete action."""

import re
from functools import cached_property

from outfold.agents.chat import Chat
from outfold.agents.drafts import continuation, rest_of
from outfold.agents.episode import Action, Episode, Propose, Solve

CLOSING_TAGS = ("</search>", "</answer>", "</question>")  # an action can be complete only after one of these
_THOUGHT = re.compile(r"<think>(.*?)(?:</think>|\Z)", re.DOTALL)
_ELEMENT = re.compile(r"<(search|answer|question)>((?:(?!<(?:search|answer|question)>).)*?)</\1>", re.DOTALL)


def parse_action(text: str, *, proposing: bool) -> Action:
    """The first complete action in what the policy wrote. Tags inside its reasoning are not actions."""
    opening = _THOUGHT.match(text.lstrip())
    reasoned = bool(opening and opening[1].strip())
    found: dict[str, str] = {}
    for tag, content in _ELEMENT.findall(_THOUGHT.sub("", text)):
        if tag == "search":
            return Action(query=content.strip(), reasoned=reasoned)
        found.setdefault(tag, content.strip())
        if "answer" in found and ("question" in found or not proposing):
            return Action(answer=found["answer"], question=found["question"] if proposing else None, reasoned=reasoned)
    return Action(reasoned=reasoned)


class FreeTurn:
    choice = None

    def __init__(self, chat: Chat, episode: Episode, limit: int) -> None:
        self.chat, self.episode, self.limit = chat, episode, min(limit, episode.room)
        self.written: list[int] = []
        self.action = Action()
        self.done = self.exhausted = self.limit <= 0

    @property
    def tokens_left(self) -> int:
        return self.limit - len(self.written)

    def advance(self, token: int) -> None:
        self.written.append(token)
        ended, full = token in self.chat.end_tokens, self.tokens_left <= 0
        if ended or full or ">" in self.chat.piece(token):
            text = "<think>" * self.chat.opens_thought + self.chat.decode(self.written)
            self.action = parse_action(text, proposing=isinstance(self.episode.task, Propose))
            acted = self.action.query is not None or self.action.answer is not None
            self.done = acted or ended or full
            self.exhausted = full and not (acted or ended)

    def spell(self, action: Action) -> list[int]:
        """The ids that write `action`, for teaching it."""
        parts = {"search": action.query, "question": action.question, "answer": action.answer}
        elements = (self.chat.element(tag, self.chat.text(f" {text}")) for tag, text in parts.items() if text)
        thought = self.chat.markup("</think>") if self.chat.opens_thought else ()
        return [*thought, *(token for element in elements for token in element)]

    def draft(self) -> list[int]:
        guess = rest_of(self._likeliest_opening, self.written) or continuation(self.episode.trace.ids)
        return guess[: self.tokens_left - 1]

    @cached_property
    def _likeliest_opening(self) -> list[int]:
        """A solver that does not reason mostly searches for its question, and then answers."""
        task = self.episode.task
        if self.chat.opens_thought or not isinstance(task, Solve):
            return []
        if task.reading or self.episode.actions:
            return list(self.chat.markup("<answer>"))
        return self.spell(Action(query=task.question))
