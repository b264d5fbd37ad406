"""JSON and JSON Lines to rows, whichever of the two the file is named as. Arrays and lines are streamed."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from outfold.corpus.columns import Row, as_row, strings
from outfold.corpus.files import MAX_FILE_CHARACTERS, MAX_ROW_CHARACTERS, Unreadable, open_text, suffix
from outfold.corpus.layouts import KNOWN_COLUMNS, MAIN_COLUMNS
from outfold.text import word_count

MAX_NESTING = 100
_BLOCK_CHARACTERS = 1 << 20
_SPACE = re.compile(r"[\s\ufeff\x1a]*")  # files that were joined end to end keep their byte-order marks
# Decimals stay as written, so that 1.10 is not 1.1. Raw tabs and line breaks in strings are let through.
_DECODER = json.JSONDecoder(parse_float=str, parse_constant=lambda _: None, strict=False)
_TOO_DEEP = f"nested more than {MAX_NESTING} levels deep."


def json_rows(path: Path, named: frozenset[str]) -> Iterator[tuple[int, Row]]:
    """Rows with their line numbers, or with their places in the file's array."""
    with open_text(path) as file:
        stream = _Stream(file, path)
        whole = suffix(path) == ".json"
        count = 0
        while start := stream.peek():
            line = stream.line
            if start == "[":
                values = stream.items()
            else:
                value = stream.value(MAX_FILE_CHARACTERS if whole else MAX_ROW_CHARACTERS)
                alone = count == 0 and whole and isinstance(value, dict) and not stream.peek()
                values = iter(_unwrap(value, named) if alone else [value])
            for value in values:
                count += 1
                if not isinstance(value, dict):
                    place = f"row {count}" if start == "[" else f"line {line}"
                    raise Unreadable(path, f"a row must be a JSON object, and this is {json.dumps(value):.40}.", place)
                if value:
                    yield count if whole or start == "[" else line, as_row(value)


def _unwrap(value: Row, named: frozenset[str]) -> list[Any]:
    """The rows of a file that is one object: `{"data": [...]}`, `{id: row}`, `{title: text}`, or a single row."""
    row = as_row(value)
    lists = {key: item for key, item in row.items() if isinstance(item, list) and item and isinstance(item[0], dict)}
    own = {key for key in row if key in MAIN_COLUMNS | named | {"paragraphs", "ctxs"}}
    if own - (lists.keys() - {"paragraphs", "ctxs"}) and not _is_keyed_text(row, named):
        return [value]
    if "data" in lists or len(lists) == 1:
        return lists.get("data") or next(iter(lists.values()))
    if all(isinstance(item, dict) for item in value.values()):
        return [{"id": key} | item for key, item in value.items()]
    if _is_keyed_text(row, named):
        return [
            {"title": key, "sentences": item} if isinstance(item, list) else {"title": key, "text": item}
            for key, item in value.items()
        ]
    return [value]


def _is_keyed_text(row: Row, named: frozenset[str]) -> bool:
    """Whether the keys are titles. Settings files map names to strings too, but not to prose."""
    if not all(isinstance(item, str | list) for item in row.values()):
        return False
    if len(row) < 30 and row.keys() & (KNOWN_COLUMNS | named):  # among many titles, one may well be "Article"
        return False
    return 2 * sum(word_count(" ".join(strings(item))[:200]) >= 4 for item in row.values()) > len(row)


def _too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_NESTING + 1):
        containers = [item.values() if isinstance(item, dict) else item for item in level if type(item) in (dict, list)]
        if not containers:
            return False
        level = [child for container in containers for child in container]
    return True


class _Stream:
    """JSON values, one after another, from a window that slides over the file."""

    def __init__(self, file: TextIO, path: Path) -> None:
        self.line = 1
        self._file = file
        self._path = path
        self._window = ""
        self._position = 0

    def peek(self) -> str:
        """The next character that is not space, or nothing at the end of the file."""
        while True:
            if space := _SPACE.match(self._window, self._position):
                self._advance(space.end())
            if self._position < len(self._window) or not self._extend():
                return self._window[self._position : self._position + 1]

    def items(self) -> Iterator[Any]:
        self._advance(self._position + 1)
        while self.peek() != "]":
            yield self.value(MAX_ROW_CHARACTERS)
            if self.peek() == ",":
                self._advance(self._position + 1)
            elif self.peek() != "]":
                raise self._fault("not valid JSON (a comma or the closing bracket is missing).")
        self._advance(self._position + 1)

    def value(self, limit: int) -> Any:
        too_long = f"one JSON value may have {limit:,} characters at most. Write smaller rows, as JSON Lines."
        while True:
            try:
                value, end = _DECODER.raw_decode(self._window, self._position)
                break
            except json.JSONDecodeError as error:
                cut_short = error.msg.startswith("Unterminated") or error.pos > len(self._window) - 16
                if cut_short and len(self._window) - self._position > limit:
                    raise self._fault(too_long) from error
                if not (cut_short and self._extend()):
                    line = self.line + self._window.count("\n", self._position, error.pos)
                    where = f" on line {line}" if line != self.line else ""
                    raise self._fault(f"not valid JSON ({error.msg.removesuffix(' at')}{where}).") from error
            except RecursionError as error:
                raise self._fault(_TOO_DEEP) from error
            except ValueError as error:
                raise self._fault("a number has too many digits.") from error
        if end - self._position > limit:
            raise self._fault(too_long)
        brackets = self._window.count("[", self._position, end) + self._window.count("{", self._position, end)
        if brackets > MAX_NESTING and _too_deep(value):
            raise self._fault(_TOO_DEEP)
        self._advance(end)
        return value

    def _advance(self, position: int) -> None:
        self.line += self._window.count("\n", self._position, position)
        self._position = position

    def _extend(self) -> bool:
        """Double what is unread, so that a long value is parsed only a few times."""
        more = self._file.read(max(_BLOCK_CHARACTERS, len(self._window) - self._position))
        if more:
            self._window, self._position = self._window[self._position :] + more, 0
        return bool(more)

    def _fault(self, cause: str) -> Unreadable:
        return Unreadable(self._path, cause, f"line {self.line}")
