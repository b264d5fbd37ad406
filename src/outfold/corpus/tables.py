"""Read texts and questions out of rows, as a layout directs."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import repeat
from typing import Any

import regex

from outfold.config import CorpusSettings
from outfold.corpus import layouts
from outfold.corpus.columns import Row, answers_in, as_row, column_name, first_strings, has, lookup, possible, strings
from outfold.corpus.files import Report, Unreadable
from outfold.corpus.layouts import Ids, Names, QuestionLayout, TextLayout
from outfold.corpus.links import links_in_cell, renamed_links
from outfold.corpus.rows import Table
from outfold.records import Passage, Question
from outfold.text import word_count

EVERY_ROW = "#"  # as the id column, makes each row a source
ROWS_TO_RECOGNISE = 100
TITLE_WORDS = 30

_CHUNK_NUMBER = regex.compile(r"#\d+(?:_\d+)?$")
_SENTENCE_END = regex.compile(r"[\p{Sentence_Terminal},;:]$")


class NoLayout(Unreadable):
    """The table is sound, but no layout finds in it what was asked for."""


@dataclass(frozen=True, slots=True)
class _Text:
    text: str
    title: str
    document_id: str
    row_id: str
    origin: str
    keys: tuple[str, ...]
    links: tuple[str, ...]
    layout: TextLayout


def named_columns(settings: CorpusSettings) -> frozenset[str]:
    values = (value for key, value in settings.model_dump().items() if key.endswith("_column") and value)
    return frozenset(column_name(value) for value in values if not value.isdecimal() and value != EVERY_ROW)


def table_texts(table: Table, settings: CorpusSettings, owners: dict[str, str], report: Report) -> Iterator[Passage]:
    """Whole texts with their sources. `owners` keeps apart the row ids of tables that each count from 1."""
    renamed = None
    for source, found in _sourced(table, settings, owners, report):
        if found.links and renamed is None:
            # A link may give the id of a later row whose source is named otherwise, so this takes a second reading.
            rows = _sourced(table, settings, owners, lambda _: None)
            renamed = {row.row_id: name for name, row in rows if name != row.row_id and not _has_own_id(row, settings)}
        links = renamed_links(found.links, renamed) if renamed else found.links
        title = found.title.replace("_", " ") if found.layout.underscored_titles else found.title
        yield Passage(source, " ".join(title.split()), found.text, found.keys, links)


def _has_own_id(found: _Text, settings: CorpusSettings) -> bool:
    return bool(found.document_id) and settings.id_column != EVERY_ROW


def _sourced(
    table: Table, settings: CorpusSettings, owners: dict[str, str], report: Report
) -> Iterator[tuple[str, _Text]]:
    ids_are_chunks = None
    for found in _texts(table, settings, report):
        group = found.title or found.origin
        if found.row_id and group and found.layout.ids is Ids.UNKNOWN and ids_are_chunks is None:
            ids_are_chunks = _ids_number_chunks(table, settings)
        if found.document_id:
            source = found.document_id
        elif found.row_id and not (group and (found.layout.ids is Ids.CHUNKS or ids_are_chunks)):
            is_first = owners.setdefault(found.row_id, table.name) == table.name
            source = found.row_id if is_first else f"{table.name}#{found.row_id}"
        else:
            source = group or table.name
        yield source, found


def table_questions(table: Table, settings: CorpusSettings, report: Report) -> Iterator[Question]:
    def candidates(row: Row) -> list[QuestionLayout]:
        named = _named(table, row, question=settings.question_column, answer=settings.answer_column)
        if "answer" in named:
            named["aliases"] = ()
        choices = (layouts.PLAIN_QUESTION,) if "question" in named else layouts.QUESTION_LAYOUTS
        return [replace(layout, **named) for layout in choices] if named else list(choices)

    def fits(layout: QuestionLayout, item: Row) -> bool:
        return _has_any(item, layout.question) and _has_any(item, layout.answer)

    def asks(row: Row) -> bool:
        return any(_first(row, layout.question) for layout in candidates(row))

    unanswerable = []
    options = "--set corpus.question_column=NAME --set corpus.answer_column=NAME"
    for number, layout, items in _match(table, candidates, fits, "questions with answers", options, report, asks):
        for item in items:
            asked = first_strings(item, layout.question)
            answers = next(filter(None, (answers_in(lookup(item, name)) for name in layout.answer)), ())
            if item.get("is_impossible") is True or item.get("answerable") is False:
                unanswerable.append(number)
            elif asked and answers:
                text = asked[-1].rpartition(layout.after)[2] if layout.after else asked[0]
                aliases = (alias for name in layout.aliases for alias in answers_in(lookup(item, name)))
                source = _first(item, _named(table, item, id=_id_column(settings)).get("id", layout.source))
                yield Question(" ".join(text.split()), tuple(dict.fromkeys((*answers, *aliases))), source or None)
            elif asked or answers:
                cause = f"the question '{asked[-1]:.60}' has no answer" if asked else "an answer has no question"
                raise table.fault(f"{cause}. Fill it in or remove the row.", number)
    _report_rows(table, unanswerable, "marked as having no answer", report)


def _texts(table: Table, settings: CorpusSettings, report: Report) -> Iterator[_Text]:
    def candidates(row: Row) -> list[TextLayout]:
        named = _named(
            table, row, text=settings.text_column, title=settings.title_column, document_id=_id_column(settings)
        )
        named |= _named(table, row, group=settings.group_column)
        choices = (layouts.PLAIN_TEXT,) if "text" in named else layouts.TEXT_LAYOUTS
        if "text" not in named and _has_any(row, layouts.ANSWER):
            # A row of a question file: its id is the question's, and its only text may be the question.
            asked = _named(table, row, question=settings.question_column, answer=settings.answer_column)
            private = sum(asked.values(), () if _has_any(row, layouts.QUESTION) else ("text",))
            return [_beside_question(replace(layout, **named), private) for layout in choices]
        return [replace(layout, **named) for layout in choices] if named else list(choices)

    def fits(layout: TextLayout, item: Row) -> bool:
        if not (names := possible(item, layout.text)):
            return False
        # An object is no text, and neither is a list of them; an empty cell is one.
        values = (lookup(item, name) for name in names if has(item, name))
        return all(has(item, name) for name in layout.needs) and any(not value or strings(value) for value in values)

    empty, checked = [], False
    columns = {"title": settings.title_column, "id": _id_column(settings), "group": settings.group_column}
    for number, layout, items in _match(table, candidates, fits, "documents", "--set corpus.text_column=NAME", report):
        if not checked:
            checked = True
            for option, column in columns.items():
                if not all(_has_any(items[0], names) for names in _named(table, items[0], column=column).values()):
                    raise table.fault(f"corpus.{option}_column is '{column}', but {_describe(items[0])}.", number)
        for item in items:
            found = _read_text(item, layout)
            if not found.text:
                empty.append(number)
            else:
                yield replace(found, document_id=f"{table.name}#{number}") if settings.id_column == EVERY_ROW else found
    _report_rows(table, empty, "with no text", report)


def _beside_question(layout: TextLayout, private: Names) -> TextLayout:
    if layout.within:
        return layout
    return replace(layout, text=tuple(name for name in layout.text if name not in private), ids=Ids.QUESTIONS)


def _read_text(item: Row, layout: TextLayout) -> _Text:
    # KILT marks its headings and list items.
    parts = [part.replace("BULLET::::", "").replace("Section::::", "") for part in first_strings(item, layout.text)]
    text, title = layout.joint.join(parts), _first(item, layout.title)
    if layout.title_is_first_line:
        title, text = _split_title(text, title)
    document_id = _first(item, layout.document_id)
    if document_id == item.get("docid") and layout.document_id is layouts.DOCUMENT_ID:
        document_id = _CHUNK_NUMBER.sub("", document_id)  # Mr. TyDi and MIRACL write article#passage
    row_id = "" if layout.ids is Ids.QUESTIONS else _first(item, layout.row_id)
    origin = _first(item, layouts.ORIGIN)  # a `document` column is either the text or the name of its document
    keys, links = tuple(first_strings(item, layout.group)), links_in_cell(item.get("links"))
    return _Text(text, title, document_id, row_id, "" if origin in parts else origin, keys, links, layout)


def _split_title(text: str, title: str) -> tuple[str, str]:
    """The first line is a title if text follows it, and it is quoted or does not read as a sentence."""
    line, _, rest = (part.strip() for part in text.partition("\n"))
    quoted = len(line) > 1 and line[0] == line[-1] == '"'
    first = line[1:-1].replace('""', '"') if quoted else line
    if title:
        return title, rest if rest and first == title else text
    is_sentence = not quoted and _SENTENCE_END.search(line) and not rest.startswith(line) and word_count(line) > 5
    return (first, rest) if rest and word_count(line) <= TITLE_WORDS and not is_sentence else ("", text)


def _ids_number_chunks(table: Table, settings: CorpusSettings) -> bool:
    """Whether numbered rows share a title before any id repeats, or the ids of titled rows merely count them.

    This reads the table a second time, but in a file of chunks only as far as the second chunk of a document.
    """
    ids: set[int] = set()
    groups: set[int] = set()
    origin_repeats, counting = False, True
    for found in _texts(table, settings, lambda _: None):
        group = found.title or found.origin
        if not found.row_id or not group:
            continue
        if hash(found.row_id) in ids and not origin_repeats:
            return False
        if hash(group) in groups and any(map(str.isdigit, found.row_id)):
            if found.title:
                return True
            origin_repeats = True
        counting &= bool(found.title) and found.row_id.removesuffix(".0") in (str(len(ids)), str(len(ids) + 1))
        ids.add(hash(found.row_id))
        groups.add(hash(group))
        if origin_repeats and len(groups) > 1:  # one `source` on every row names the collection, not a document
            return True
    return counting


def _match(
    table: Table,
    candidates: Callable[[Row], list[Any]],
    fits: Callable[[Any, Row], bool],
    wanted: str,
    options: str,
    report: Report,
    must_fit: Callable[[Row], bool] = lambda row: False,
) -> Iterator[tuple[int, Any, list[Row]]]:
    """Each row's number, the first layout that fits it, and the items which that layout finds in it."""
    unmatched: list[int] = []
    misfit = None
    first: Row = {}
    matched = False
    for number, row in table.rows():
        first = first or row
        for layout in candidates(row):
            items = _items(row, layout.within, layout.group if isinstance(layout, TextLayout) else ())
            if items and any(fits(layout, item) for item in items):
                matched = True
                yield number, layout, items
                break
        else:
            unmatched.append(number)
            if not misfit and must_fit(row):
                misfit = table.fault(f"other rows hold {wanted}, but here {_describe(row)}.", number)
            if not matched and len(unmatched) == ROWS_TO_RECOGNISE:
                break
    if not first:
        raise NoLayout(table.path, "has no rows.")
    if not matched:
        numbers = ", or give column numbers if there is no header" if table.spreadsheet else ""
        cause = f"no {wanted} found: {_describe(first)}. Choose with {options}{numbers}."
        raise NoLayout(table.path, cause, f"{table.unit} {unmatched[0]}")
    if misfit:
        raise misfit
    _report_rows(table, unmatched, f"without the columns for {wanted}", report)


def _items(row: Row, within: Names, inherited: Names) -> list[Row]:
    if not within:
        return [row]
    items: list[Any] = []
    for path in possible(row, within):
        value = lookup(row, path)
        if isinstance(value, dict) and all(isinstance(column, list) for column in value.values()):
            # Hugging Face stores a list of objects as an object of lists.
            value = [dict(zip(value, cells, strict=True)) for cells in zip(*value.values(), strict=False)]
        if isinstance(value, list):
            items += [item for group in value if isinstance(group, list) for item in group] if "." in path else value
    if not items:
        return []
    shared = {key: value for key, value in row.items() if key in layouts.TITLE + layouts.DOCUMENT_ID or key == "query"}
    shared |= {name: lookup(row, name) for name in inherited if has(row, name)}
    return [shared | as_row(item) for item in items if isinstance(item, dict | list)]


def _named(table: Table, row: Row, **columns: str | None) -> dict[str, Any]:
    """The user's columns, as fields of a layout. Numbers count a spreadsheet's columns, and leave other files be."""
    named = {}
    for field, column in columns.items():
        if column and not column.isdecimal():
            named[field] = (column_name(column),)
        elif column and table.spreadsheet:
            place = int(column)
            named[field] = (list(row)[place - 1] if 0 < place <= len(row) else column,)
    return named


def _id_column(settings: CorpusSettings) -> str | None:
    return None if settings.id_column == EVERY_ROW else settings.id_column


def _has_any(row: Row, names: Names) -> bool:
    return any(map(has, repeat(row), possible(row, names)))


def _first(row: Row, names: Names) -> str:
    return found[0] if (found := first_strings(row, names)) else ""


def _describe(row: Row) -> str:
    shown = [f"{key} ({str(value).strip():.30})" if key.isdecimal() else key for key, value in row.items() if value]
    return f"the columns are {', '.join(shown[:20])}{' and more' if len(shown) > 20 else ''}"


def _report_rows(table: Table, numbers: list[int], what: str, report: Report) -> None:
    if numbers:
        count = f"{len(numbers):,} entries" if len(numbers) > 1 else "1 entry"
        report(f"{count} {what}, from {table.unit} {numbers[0]}; the rest of the file was read")
