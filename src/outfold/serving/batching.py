"""Questions that arrive while the model is busy are answered together in its next batch."""

import asyncio
from collections.abc import Callable, Sequence
from typing import Any

from outfold.errors import UserError

Reply = dict[str, Any]
MOST_WAITING = 256


class Busy(Exception):
    """Too many questions are waiting."""


class Batcher:
    def __init__(self, ask_all: Callable[[Sequence[str]], list[Reply]]) -> None:
        self.ask_all = ask_all
        self._waiting: list[tuple[str, asyncio.Future[Reply | Exception]]] = []
        self._model = asyncio.Lock()

    async def ask(self, question: str) -> Reply:
        if len(self._waiting) >= MOST_WAITING:
            raise Busy
        self._waiting.append((question, outcome := asyncio.get_running_loop().create_future()))
        async with self._model:
            if not outcome.done():
                batch, self._waiting = self._waiting, []
                found = await asyncio.to_thread(self._answer, [text for text, _ in batch])
                for (_, waiter), reply in zip(batch, found, strict=True):
                    waiter.set_result(reply)
        if isinstance(result := outcome.result(), Exception):
            raise result
        return result

    def _answer(self, questions: list[str]) -> Sequence[Reply | Exception]:
        try:
            return self.ask_all(questions)
        except UserError as error:  # one bad question must not fail the others
            return [error] if len(questions) == 1 else [self._answer([question])[0] for question in questions]
        except Exception as error:
            return [error] * len(questions)
