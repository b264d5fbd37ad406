"""Any table to rows."""

import gzip
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from outfold.corpus.columns import Row, as_row
from outfold.corpus.csv_rows import csv_rows
from outfold.corpus.files import Unreadable, suffix
from outfold.corpus.json_rows import json_rows


@dataclass(frozen=True)
class Table:
    """Numbered rows that can be read again. `path` is for messages; `name` is the path within the corpus."""

    path: Path
    name: str
    rows: Callable[[], Iterator[tuple[int, Row]]]
    unit: str = "row"
    spreadsheet: bool = False

    def fault(self, cause: str, number: int) -> Unreadable:
        return Unreadable(self.path, cause, f"{self.unit} {number}")


def _parquet_rows(path: Path, named: frozenset[str]) -> Iterator[tuple[int, Row]]:
    import pyarrow
    import pyarrow.parquet

    try:
        with (gzip.open if path.suffix.lower() == ".gz" else open)(path, "rb") as file:
            batches = pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20).iter_batches(256, use_threads=False)
            yield from enumerate((as_row(row) for batch in batches for row in batch.to_pylist()), 1)
    except (OSError, EOFError, zlib.error, pyarrow.ArrowException) as error:
        raise Unreadable(path, f"cannot be read as Parquet ({str(error).rstrip('.')}).") from error


TABLE_READERS = {
    ".json": (json_rows, "row"),
    ".jsonl": (json_rows, "line"),
    ".ndjson": (json_rows, "line"),
    ".csv": (csv_rows, "line"),
    ".tsv": (csv_rows, "line"),
    ".parquet": (_parquet_rows, "row"),
}


def open_table(path: Path, name: str, named: frozenset[str] = frozenset()) -> Table:
    """`named` holds the user's own column names, by which a header can be found."""
    if suffix(path) not in TABLE_READERS:
        raise Unreadable(path, f"not a table. Tables end in {', '.join(TABLE_READERS)}, or in one of those and .gz.")
    reader, unit = TABLE_READERS[suffix(path)]
    return Table(path, name, partial(reader, path, named), unit, spreadsheet=reader is csv_rows)


def read_rows(path: Path) -> Iterator[tuple[int, Row]]:
    """Stream the rows of a table, each with its line or row number.

    Column names are in lower case, with underscores for spaces. CSV cells and JSON decimals are text, as written.
    """
    return open_table(Path(path), Path(path).name).rows()
