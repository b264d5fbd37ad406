"""Tables to rows."""

import gzip
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any


def read_rows(path: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    with (gzip.open if path.suffix == ".gz" else open)(path, "rt", encoding="utf-8-sig") as file:
        if path.suffix == ".json":
            value = json.load(file)
            yield from enumerate(value["data"] if isinstance(value, dict) else value, 1)
        else:
            yield from ((number, json.loads(line)) for number, line in enumerate(file, 1) if line.strip())
