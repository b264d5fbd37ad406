"""Find values in a row, and read them as text."""

import ast
import json
import re
import warnings
from functools import lru_cache
from typing import Any

from outfold.corpus.chunking import clean

Row = dict[str, Any]

_QUOTED = r"""(?:'(?:[^'\\\n]|\\.)*+'|"(?:[^"\\\n]|\\.)*+")"""
_PRINTED_LIST = re.compile(rf"\[\s*+(?:{_QUOTED}\s*+,?\s*+)*+\]")


@lru_cache(maxsize=4096)
def column_name(header: str) -> str:
    """`Golden Answers `, `golden-answers` and `golden_answers` are one column."""
    return re.sub(r"[\s-]+", "_", clean(header).replace("\u200b", "").strip().rstrip(":*").strip().casefold())


def as_row(value: Any) -> Row:
    """An object with its keys made regular, or a list with its items numbered from 1."""
    if isinstance(value, dict):
        return {column_name(str(key)): item for key, item in value.items()}
    if isinstance(value, list):
        return {str(number): item for number, item in enumerate(value, 1)}
    return {"1": value}


def lookup(row: Row, path: str) -> Any:
    """The value at a dotted path, or None. A path through a list gives a list of values."""
    if path in row or "." not in path:
        return row.get(path)
    head, rest = path.split(".", 1)
    value = row.get(head)
    if isinstance(value, list):
        found = (lookup(as_row(item), rest) for item in value if isinstance(item, dict))
        return [item for item in found if item is not None] or None
    return lookup(as_row(value), rest) if isinstance(value, dict) else None


def has(row: Row, path: str) -> bool:
    return path in row or ("." in path and lookup(row, path) is not None)


def possible(row: Row, paths: tuple[str, ...]) -> tuple[str, ...]:
    """Those that begin with one of the row's columns. A layout knows dozens of names, and a file uses few."""
    return _beginning_with(tuple(row), paths) if paths else ()


@lru_cache(maxsize=256)
def _beginning_with(columns: tuple[str, ...], paths: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(path for path in paths if path in columns or path.partition(".")[0] in columns)


def strings(value: Any) -> list[str]:
    """The non-empty texts in a value or a list of values. Objects and bytes hold none."""
    if isinstance(value, list):
        return [text for item in value for text in strings(item)]
    if value is None or isinstance(value, dict | bytes) or value != value:  # pandas writes NaN for an empty cell
        return []
    if isinstance(value, bool):
        return ["yes" if value else "no"]
    if isinstance(value, float) and value.is_integer():  # and turns whole numbers to floats beside one
        value = int(value)
    text = clean(str(value)).strip()
    return [text] if text else []


def first_strings(row: Row, paths: tuple[str, ...]) -> list[str]:
    """The texts in the first of `paths` that has any."""
    for path in possible(row, paths):
        if (value := lookup(row, path)) is not None and (texts := strings(value)):
            return texts
    return []


def answers_in(value: Any) -> tuple[str, ...]:
    """The answers in a text, a number or a list, or in a cell that holds a list as JSON, Python or NumPy prints it."""
    if isinstance(value, str):
        value = _printed_list(value.strip())
    return tuple(dict.fromkeys(" ".join(answer.split()) for answer in strings(value)))


def _printed_list(cell: str) -> list[Any] | str:
    try:
        if cell.startswith('["'):
            return json.loads(cell, parse_float=str)
        if _PRINTED_LIST.fullmatch(cell):
            # Item by item: NumPy prints no commas, and Python would join such items into one.
            with warnings.catch_warnings(action="ignore"):
                return [ast.literal_eval(item) for item in re.findall(_QUOTED, cell)]
    except ValueError, SyntaxError, RecursionError:
        pass  # it only looked like a list, so it is the answer as written
    return cell
