"""Writes a run one step at a time, so that a kill at any moment loses that step at most.

A step's logs and weights reach the disk first. Its line in steps.jsonl comes last, and commits them. Opening a run
for writing removes whatever was not committed.
"""

import json
import os
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path

from outfold.errors import Outage, exists
from outfold.runs.run import STEPS, Log, Row, Run


def write_durably(path: Path, data: bytes, mode: str = "wb") -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open(mode) as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
    except OSError as error:
        raise Outage(f"Cannot write {path}: {error.strerror}.") from error


def write_rows(path: Path, rows: Iterable[Row], mode: str = "wb") -> None:
    write_durably(path, b"".join(map(json_line, rows)), mode)


def json_line(row: Row) -> bytes:
    # A lone surrogate has no UTF-8 form, and its backslash escape is valid JSON.
    return json.dumps(row, ensure_ascii=False, allow_nan=False).encode(errors="backslashreplace") + b"\n"


class Journal(Run):
    """Its caller holds the run's lock."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self.versions: dict[str, str] = dict(self.last_step["versions"])
        self._rows: dict[Log, list[Row]] = defaultdict(list)
        self._files: dict[Path, bytes] = {}
        self.on_step: Callable[[Row], None] = lambda _: None
        self._drop_uncommitted()

    def step(self, stage: str, round_number: int, name: object, work: Callable[[], Row]) -> Row:
        """The result of `work`, or its recorded result if this step was done before."""
        key = f"{round_number}/{stage}/{name}"
        if key not in self.steps:
            started = time.monotonic()
            result = work()
            step = {"key": key, "round": round_number, "stage": stage, "result": result}
            self._commit(step | {"seconds": round(time.monotonic() - started, 3)})
            self.on_step(self.steps[key])
        return self.steps[key]["result"]

    def log(self, log: Log, rows: Iterable[Row]) -> None:
        self._rows[log] += rows

    def save_version(self, role: str, version: str, weights: bytes) -> None:
        """Only the newest version of a role stays on disk."""
        self.versions[role] = version
        self._files[self.version_path(version)] = weights

    def save_checkpoint(self, name: str, weights: bytes) -> None:
        self._files[self.checkpoint_path(name)] = weights

    def _commit(self, step: Row) -> None:
        log_bytes = dict(self.last_step["log_bytes"])
        for log, rows in self._rows.items():
            data = b"".join(map(json_line, rows))
            write_durably(self.folder / log, data, "ab")
            log_bytes[log] = log_bytes.get(log, 0) + len(data)
        for path, data in self._files.items():
            write_durably(path, data)
        line = json_line(step | {"log_bytes": log_bytes, "versions": self.versions})
        write_durably(self.folder / STEPS, line, "ab")
        self.steps[step["key"]] = json.loads(line)  # a fresh result is then exactly what a resumed run reads
        self._rows.clear()
        self._files.clear()
        self._drop_old_versions()

    def _drop_uncommitted(self) -> None:
        sizes: dict[str, int] = {log: self.last_step["log_bytes"].get(log, 0) for log in Log}
        if exists(self.folder / STEPS):
            sizes[STEPS] = (self.folder / STEPS).read_bytes().rfind(b"\n") + 1
        for name, size in sizes.items():
            if self._require_size(self.folder / name, size) > size:
                os.truncate(self.folder / name, size)
        self._drop_old_versions()

    def _drop_old_versions(self) -> None:
        newest = {self.version_path(version) for version in self.versions.values()}
        for path in set(self.version_path("any").parent.glob("*.safetensors")) - newest:
            path.unlink()
