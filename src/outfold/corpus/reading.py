"""A file or folder to passages and questions."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from outfold.config import CorpusSettings
from outfold.corpus.chunking import chunk
from outfold.corpus.files import Skipped
from outfold.corpus.rows import read_rows
from outfold.errors import UserError
from outfold.records import Passage, Question

TABLES = (".json", ".jsonl", ".gz")


def _files(path: Path) -> list[tuple[Path, str]]:
    if not path.exists():
        raise UserError(f"{path} does not exist.")
    if path.is_file():
        return [(path, path.name)]
    return [(file, file.relative_to(path).as_posix()) for file in sorted(path.rglob("*")) if file.is_file()]


def _texts(file: Path, name: str) -> Iterator[Passage]:
    if file.suffix not in TABLES:
        text = file.read_text(encoding="utf-8-sig")
        headings = (line.lstrip("# ") for line in text.splitlines() if line.startswith("#"))
        yield Passage(name, next(headings, file.stem), text)
        return
    for _, row in read_rows(file):
        for item in row.get("paragraphs") or row.get("ctxs") or [row]:
            title = item.get("title") or row.get("title", "")
            if text := item.get("context") or item.get("text"):
                yield Passage(title or str(row.get("id", name)), title.replace("_", " "), text)


def read_passages(path: Path, settings: CorpusSettings, skipped: list[Skipped] | None = None) -> Iterator[Passage]:
    seen = set()
    for file, name in _files(path):
        if file.suffix not in (*TABLES, ".txt", ".md"):
            if skipped is not None:
                skipped.append(Skipped(name, "unsupported file type"))
            continue
        for whole in _texts(file, name):
            for text in chunk(whole.text, settings.passage_words):
                if (whole.source, text) not in seen:
                    seen.add((whole.source, text))
                    yield Passage(whole.source, whole.title, text)


def read_questions(path: Path, settings: CorpusSettings | None = None) -> list[Question]:
    questions = []
    for _, row in (row for file, _ in _files(path) if file.suffix in TABLES for row in read_rows(file)):
        for qa in (qa for paragraph in row.get("paragraphs", []) for qa in paragraph.get("qas", [])):
            questions.append(Question(qa["question"], tuple(a["text"] for a in qa["answers"]), row["title"]))
        if "question" in row:
            answers = row.get("answers") or row.get("golden_answers") or row["answer"]
            source = row.get("nq_annotated_gold", {}).get("title") or row.get("source")
            questions.append(
                Question(row["question"], (answers,) if isinstance(answers, str) else tuple(answers), source)
            )
    return questions


def inspect(path: Path, settings: CorpusSettings | None = None) -> dict[str, Any]:
    skipped: list[Skipped] = []
    sources = [passage.source for passage in read_passages(path, settings or CorpusSettings(), skipped)]
    return {
        "sources": len(set(sources)),
        "passages": len(sources),
        "questions": len(read_questions(path, settings)),
        "skipped": [{"path": item.path, "reason": item.reason} for item in skipped],
    }
