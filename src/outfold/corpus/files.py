"""Find the files of a corpus, and open them as text."""

import gzip
import io
import os
import stat
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TextIO

from outfold.errors import UserError

MAX_ROW_CHARACTERS = 64_000_000
MAX_FILE_CHARACTERS = 512_000_000  # for files that must be read whole

Report = Callable[[str], None]  # takes the reason that a part of a file was not read

_OUR_FOLDERS = {"outfold-run.json": "a training run", "outfold-index.json": "a search index"}
_TOOL_FOLDERS = ("__pycache__", "node_modules")


@dataclass(frozen=True, slots=True)
class Skipped:
    """A file, a folder or a part of a file that was not read. `path` is relative to the corpus."""

    path: str
    reason: str


class Unreadable(UserError):
    """One file is at fault, so the rest of its folder may still be read."""

    def __init__(self, path: Path, cause: str, place: str = "") -> None:
        super().__init__(f"{path}, {place}: {cause}" if place else f"{path}: {cause}")
        self.path, self.cause, self.place = path, cause, place
        self.reason = f"{place}: {cause}" if place else cause


def suffix(path: Path) -> str:
    """The lower-case extension, looking through `.gz`."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def display_name(path: Path) -> str:
    """The path with forward slashes, and with any bytes that are not text spelled out."""
    return os.fsencode(path.as_posix()).decode(errors="backslashreplace")


def walk(root: Path) -> Iterator[Path | Skipped]:
    """Everything under `root`, in an order that is the same on every machine. Links are followed, each target once."""
    if kind := _our_folder(root):
        raise UserError(f"{root} is {kind}, not a folder of documents.")
    seen: set[str] = set()
    pending, links = [root], list[Path]()
    while pending or links:
        # Links come last, so that a file which is reached both ways keeps its own name.
        path = pending.pop() if pending else links.pop(0)
        try:
            reason = None if path == root else _reason_to_skip(path, seen)
            seen.add(os.path.realpath(path))
            children = sorted(path.iterdir(), key=lambda child: child.name) if not reason and path.is_dir() else None
        except OSError as error:
            reason = f"cannot be read ({error.strerror})"
        if reason:
            yield Skipped(display_name(path.relative_to(root)), reason)
        elif children is None:
            yield path
        else:
            links += [child for child in children if os.path.islink(child)]
            pending += [child for child in reversed(children) if not os.path.islink(child)]


def _our_folder(path: Path) -> str | None:
    return next((kind for marker, kind in _OUR_FOLDERS.items() if os.path.isfile(path / marker)), None)


def _reason_to_skip(path: Path, seen: set[str]) -> str | None:
    if path.name.startswith("."):
        return "hidden"
    try:
        mode = path.stat().st_mode
    except FileNotFoundError:
        return "a broken link"
    if os.path.realpath(path) in seen:
        return "a link to something already read"
    if stat.S_ISDIR(mode):
        return "made by a build tool" if path.name in _TOOL_FOLDERS else _our_folder(path)
    return None if stat.S_ISREG(mode) else "not a regular file"


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """Open a UTF-8 file, gzipped or not. Every kind of line end reads as a line feed."""
    try:
        with io.TextIOWrapper(_open_bytes(path), encoding="utf-8-sig") as file:
            yield file
    except UnicodeDecodeError as error:
        cause = f"not UTF-8 text (byte 0x{error.object[error.start]:02x}). Save it as UTF-8."
        raise Unreadable(path, cause, f"line {_first_undecodable_line(path)}") from error
    except (OSError, EOFError, zlib.error) as error:
        raise Unreadable(path, f"cannot be read ({getattr(error, 'strerror', None) or error}).") from error


def read_text(path: Path) -> str:
    with open_text(path) as file:
        text = file.read(MAX_ROW_CHARACTERS + 1)
    if len(text) > MAX_ROW_CHARACTERS:
        raise Unreadable(path, f"one document may have {MAX_ROW_CHARACTERS:,} characters at most. Split it.")
    if "\0" in text.rstrip("\0"):
        raise Unreadable(path, "not UTF-8 text (it has zero bytes). Save it as UTF-8.")
    return text


def _open_bytes(path: Path) -> gzip.GzipFile | io.BufferedReader:
    return gzip.GzipFile(path) if path.suffix.lower() == ".gz" else path.open("rb")


def _first_undecodable_line(path: Path) -> int:
    """A decoding error gives its offset in a buffer, which means nothing to the user."""
    number = 0
    with _open_bytes(path) as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_CHARACTERS), b""), 1):
            try:
                line.decode()
            except UnicodeDecodeError:
                return number
    return number
