"""CSV and TSV to rows. Every cell stays text."""

import csv
from collections import Counter
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import TextIO

from outfold.corpus.columns import Row, column_name
from outfold.corpus.files import MAX_ROW_CHARACTERS, Unreadable, open_text, suffix
from outfold.corpus.layouts import KNOWN_COLUMNS, MAIN_COLUMNS

SAMPLE_LINES = 30
_LONGEST_HEADER = 200


def csv_rows(path: Path, named: frozenset[str]) -> Iterator[tuple[int, Row]]:
    """Rows with their line numbers. Without a header that names a known column, columns are numbered from 1."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    with open_text(path) as file:
        lines = _lines(file, path)
        sample = list(islice(lines, SAMPLE_LINES))
        delimiters = "\t,;|" if suffix(path) == ".tsv" else ",;\t|"
        delimiter, start, header = _find_header(sample, delimiters, named) or (_steadiest(sample, delimiters), 0, [])
        for name, count in Counter(header).items():
            if count > 1 and name in KNOWN_COLUMNS | named:
                raise Unreadable(path, f"{count} columns are named '{name}'. Rename all but one.", f"line {start}")
        keys = [name if name and header.count(name) == 1 else str(place) for place, name in enumerate(header, 1)]
        for line, cells in _records(chain(sample[start:], lines), delimiter, start, path):
            if not any(cell.strip() for cell in cells) or _names(cells) == header:
                continue
            if not header:
                yield line, {str(place): cell for place, cell in enumerate(cells, 1)}
            elif any(cell.strip() for cell in cells[len(header) :]):
                cause = f"{len(cells)} cells under {len(header)} headers. Quote any cell that holds {delimiter!r}."
                raise Unreadable(path, cause, f"line {line}")
            else:
                yield line, dict(zip(keys, cells + [""] * len(keys), strict=False))


def _lines(file: TextIO, path: Path) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_CHARACTERS + 1), ""), 1):
        if len(line) > MAX_ROW_CHARACTERS:
            raise Unreadable(path, f"a row may have {MAX_ROW_CHARACTERS:,} characters at most.", f"line {number}")
        if "\0" in line:
            raise Unreadable(path, "not UTF-8 text (it has zero bytes). Save it as UTF-8.", f"line {number}")
        yield line.removesuffix("\x1a")


def _names(cells: list[str]) -> list[str]:
    return [column_name(cell[:_LONGEST_HEADER]) for cell in cells]


def _sample_records(sample: list[str], delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """The records that are not empty, each with the number of its last line."""
    reader = csv.reader(sample, delimiter=delimiter, skipinitialspace=True)
    try:
        yield from ((reader.line_num, cells) for cells in reader if any(cell.strip() for cell in cells))
    except csv.Error:
        return  # reading the file proper reports it, with its line


def _find_header(sample: list[str], delimiters: str, named: frozenset[str]) -> tuple[str, int, list[str]] | None:
    """The delimiter, line and names of the row that names the most known columns. What lies above it is a title."""
    best, most = None, 0
    for delimiter in delimiters:
        widest_above = 0
        for line, cells in _sample_records(sample, delimiter):
            names = _names(cells)
            known = len(set(names) & (KNOWN_COLUMNS | named))
            width = sum(map(bool, names))
            # One known word in a row no wider than those above is data, such as the answer "Text".
            if known > most and set(names) & (MAIN_COLUMNS | named) and (known > 1 or widest_above < max(width, 2)):
                best, most = (delimiter, line, names), known
            widest_above = max(widest_above, width)
    return best


def _steadiest(sample: list[str], delimiters: str) -> str:
    """The delimiter that cuts the most rows into one same number of cells, and then into the most."""

    def agreeing_rows(delimiter: str) -> tuple[int, int]:
        widths = Counter(len(cells) for _, cells in _sample_records(sample, delimiter) if len(cells) > 1)
        return max(((rows, width) for width, rows in widths.items()), default=(0, 0))

    # Prose is full of commas and has no tabs, so tabs on every line settle it.
    if all("\t" in line for line in sample if line.strip()):
        return "\t"
    return max(delimiters, key=agreeing_rows)


def _records(lines: Iterator[str], delimiter: str, line: int, path: Path) -> Iterator[tuple[int, list[str]]]:
    """Records with their first line. Quoting is strict, since a stray quote would swallow the rows after it."""
    taken: list[str] = []
    returned: list[str] = []

    def next_line() -> str | None:
        text = returned.pop() if returned else next(lines, None)
        if text is not None:
            taken.append(text)
        return text

    reader = csv.reader(iter(next_line, None), delimiter=delimiter, skipinitialspace=True, strict=True)
    while True:
        taken.clear()
        try:
            cells = next(reader, None)
        except csv.Error as error:
            if delimiter != "\t":
                cause = f"a quoted cell does not end where it should ({error}). Write a quote inside a cell twice."
                raise Unreadable(path, cause, f"line {line + 1}") from error
            # Many TSV files have no quoting at all, and a cell may just begin with a quotation.
            cells = taken[0].removesuffix("\n").split("\t")
            returned += reversed(taken[1:])
            del taken[1:]
            reader = csv.reader(iter(next_line, None), delimiter=delimiter, skipinitialspace=True, strict=True)
        if cells is None:
            return
        yield line + 1, cells
        line += len(taken)
