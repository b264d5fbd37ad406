"""A file, folder or dataset to passages and questions, with an account of all that was not read."""

import hashlib
import logging
import os
from collections.abc import Callable, Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

from outfold.config import CorpusSettings
from outfold.corpus.chunking import chunk
from outfold.corpus.documents import DOCUMENT_READERS, read_document
from outfold.corpus.files import Report, Skipped, Unreadable, display_name, suffix, walk
from outfold.corpus.hub import dataset_tables, is_dataset
from outfold.corpus.rows import TABLE_READERS, Table, open_table
from outfold.corpus.tables import NoLayout, named_columns, table_questions, table_texts
from outfold.errors import UserError
from outfold.records import Passage, Question

logger = logging.getLogger(__name__)

_SAVE_AS = {
    **dict.fromkeys((".xlsx", ".xls", ".ods", ".numbers"), "Export it as CSV."),
    **dict.fromkeys((".doc", ".odt", ".rtf", ".pages", ".pptx", ".ppt", ".epub"), "Save it as docx or PDF."),
    **dict.fromkeys((".zip", ".tar", ".tgz", ".7z", ".bz2", ".xz", ".zst"), "Unpack it first."),
}


def read_passages(path: Path, settings: CorpusSettings, skipped: list[Skipped] | None = None) -> Iterator[Passage]:
    """Stream the passages of a corpus. What is not read is added to `skipped`, or else logged.

    A file of a folder that cannot be read is skipped. It is an error if that file is the whole corpus, or if it fails
    after some of its passages were given out.
    """
    corpus = _Corpus(path, settings, skipped)
    return _passages(corpus.texts(), settings)


def read_questions(
    path: Path, settings: CorpusSettings | None = None, skipped: list[Skipped] | None = None
) -> list[Question]:
    """The questions of a file, or of the question files in a folder, in order."""
    corpus = _Corpus(path, settings or CorpusSettings(), skipped)
    tables = [entry for entry in corpus.entries(quiet=True) if isinstance(entry, Table)]
    if is_dataset(path) and len(tables) > 1:
        raise UserError(f"{path} has several splits. Choose one of {', '.join(str(table.path) for table in tables)}.")
    questions: list[Question] = []
    for table in tables:
        try:
            questions += table_questions(table, corpus.settings, corpus.reporter(table.name))
        except NoLayout as error:
            if not corpus.is_folder:
                raise
            corpus.reporter(table.name)(error.reason)
    if not questions:
        cause = "No row has both." if tables else "They are read from JSON, JSON Lines, CSV, TSV and Parquet files."
        raise UserError(f"{path} holds no questions with answers. {cause}")
    return questions


def inspect(path: Path, settings: CorpusSettings | None = None) -> dict[str, Any]:
    """What would be read. `texts` counts distinct texts as the files give them, and `passages` their chunks."""
    skipped: list[Skipped] = []
    corpus = _Corpus(path, settings or CorpusSettings(), skipped)
    sources: set[str] = set()
    texts: set[int] = set()
    questions = 0

    def all_texts() -> Iterator[Passage]:
        nonlocal questions
        for entry in corpus.entries():
            asked, fault = _count_questions(entry, corpus) if isinstance(entry, Table) else (0, None)
            questions += asked
            for text in corpus.guarded(entry, _texts_or_fault(entry, corpus, asked, fault)):
                sources.add(text.source)
                texts.add(_key(text.source, text.text))
                yield text

    passages = sum(1 for _ in _passages(all_texts(), corpus.settings))
    counts = {"sources": len(sources), "texts": len(texts), "passages": passages, "questions": questions}
    return counts | {"skipped": [asdict(item) for item in skipped]}


def _count_questions(table: Table, corpus: _Corpus) -> tuple[int, Unreadable | None]:
    try:
        return sum(1 for _ in table_questions(table, corpus.settings, corpus.reporter(table.name))), None
    except Unreadable as error:
        return 0, error


def _texts_or_fault(entry: Path | Table, corpus: _Corpus, asked: int, fault: Unreadable | None) -> Iterator[Passage]:
    """A table needs texts or questions, not both. With neither, the message covers whichever was meant."""
    try:
        yield from corpus.entry_texts(entry)
    except NoLayout as error:
        if asked:
            return
        if fault and (not isinstance(fault, NoLayout) or corpus.settings.question_column):
            raise fault from None
        hint = (
            " For questions, set corpus.question_column and corpus.answer_column." if "column" in error.reason else ""
        )
        raise Unreadable(error.path, error.cause + hint, error.place) from None
    if fault and not isinstance(fault, NoLayout):
        corpus.reporter(corpus.name(entry))(f"its questions were not read: {fault.reason}")


def _passages(texts: Iterator[Passage], settings: CorpusSettings) -> Iterator[Passage]:
    seen: set[int] = set()
    for whole in texts:
        matched = settings.group_key(whole.source)
        keys, links = (*whole.keys, matched) if matched else whole.keys, whole.links
        for text in chunk(whole.text, settings.passage_words):
            if (key := _key(whole.source, text)) not in seen:
                seen.add(key)
                yield Passage(whole.source, whole.title, text, keys, links)
                links = ()  # once is enough, and a long page has many links and many passages


def _key(source: str, text: str) -> int:
    return int.from_bytes(hashlib.blake2b(f"{source}\0{' '.join(text.split())}".encode(), digest_size=11).digest())


class _Corpus:
    """One reading of a path."""

    def __init__(self, path: Path, settings: CorpusSettings, skipped: list[Skipped] | None) -> None:
        self.root = Path(path)
        self.settings = settings
        self.is_folder = os.path.isdir(path)
        self._skip: Callable[[Skipped], None] = _log if skipped is None else skipped.append
        self._owners: dict[str, str] = {}
        if not is_dataset(path) and not os.path.exists(path):
            raise UserError(f"{path} does not exist. For a Hugging Face dataset, write hf:NAME.")

    def name(self, entry: Path | Table) -> str:
        if isinstance(entry, Table):
            return entry.name
        return display_name(entry.relative_to(self.root if self.is_folder else self.root.parent))

    def reporter(self, name: str) -> Report:
        return lambda reason: self._skip(Skipped(name, reason))

    def entries(self, quiet: bool = False) -> Iterator[Path | Table]:
        """The tables, and the paths of all other files."""
        if is_dataset(self.root):
            yield from dataset_tables(self.root)
            return
        for found in walk(self.root) if self.is_folder else [self.root]:
            if isinstance(found, Skipped):
                if not quiet:
                    self._skip(found)
            elif suffix(found) in TABLE_READERS:
                yield open_table(found, self.name(found), named_columns(self.settings))
            else:
                yield found

    def texts(self) -> Iterator[Passage]:
        for entry in self.entries():
            yield from self.guarded(entry, self.entry_texts(entry))

    def guarded(self, entry: Path | Table, texts: Iterator[Passage]) -> Iterator[Passage]:
        begun = False
        try:
            for text in texts:
                begun = True
                yield text
        except Unreadable as error:
            if begun or not self.is_folder:
                raise
            self._skip(Skipped(self.name(entry), error.reason))

    def entry_texts(self, entry: Path | Table) -> Iterator[Passage]:
        name = self.name(entry)
        if isinstance(entry, Table):
            if self.is_folder and entry.path.name.lower().startswith("queries.") and not self.settings.text_column:
                raise NoLayout(entry.path, "holds queries, not documents.")  # BEIR gives both the same columns
            yield from table_texts(entry, self.settings, self._owners, self.reporter(name))
        elif suffix(entry) in DOCUMENT_READERS:
            yield read_document(entry, name, self.reporter(name))
        else:
            kind = f"file type {suffix(entry)}" if suffix(entry) else "a file with no extension"
            raise Unreadable(entry, f"{kind} is not supported. {_SAVE_AS.get(suffix(entry), '')}".strip())


def _log(skipped: Skipped) -> None:
    logger.warning("Skipped %s: %s", skipped.path, skipped.reason)
