"""A Hugging Face dataset, given as `hf:NAME[:CONFIG[:SPLIT]]`, to tables."""

import os
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from outfold.corpus.columns import Row, as_row
from outfold.corpus.rows import Table
from outfold.errors import UserError

PREFIX = "hf:"


def is_dataset(path: Path) -> bool:
    return str(path).startswith(PREFIX)


def dataset_tables(path: Path) -> list[Table]:
    """One table a split, streamed. NAME is a name on the hub, or a local folder."""
    name, config, split = [*str(path).removeprefix(PREFIX).split(":", 2), "", ""][:3]
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    os.environ.setdefault("HF_UPDATE_DOWNLOAD_COUNTS", "0")
    try:
        import datasets
    except ImportError as error:
        raise UserError(f"Reading {path} needs an extra: pip install 'outfold[datasets]'") from error
    try:
        if any(Path(name, marker).is_file() for marker in ("dataset_dict.json", "state.json")):
            loaded = datasets.load_from_disk(name)
        else:
            loaded = datasets.load_dataset(name, config or None, streaming=True)
    except Exception as error:  # the library has no common class for its failures
        raise UserError(f"{path} cannot be loaded: {error}") from error
    splits = {str(key): rows for key, rows in loaded.items()} if isinstance(loaded, dict) else {"train": loaded}
    if split and split not in splits:
        raise UserError(f"{path}: the dataset has no split '{split}'. It has {', '.join(splits)}.")
    return [
        Table(Path(f"{PREFIX}{name}:{config}:{key}"), key, partial(_rows, splits[key], path))
        for key in ([split] if split else sorted(splits))
    ]


def _rows(split: Iterable[Any], path: Path) -> Iterator[tuple[int, Row]]:
    try:
        yield from enumerate(map(as_row, split), 1)
    except Exception as error:
        raise UserError(f"{path} cannot be read: {error}") from error
