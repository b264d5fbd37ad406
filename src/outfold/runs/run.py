"""Reads a run directory. It sees whole steps only, so it is safe while the run trains or after it was killed."""

import json
from collections.abc import Iterator
from enum import StrEnum
from functools import cached_property
from pathlib import Path
from typing import Any

from outfold.config import Config
from outfold.errors import UserError, exists, size_of
from outfold.exclusion import History
from outfold.retrieval import Index

FORMAT_VERSION = 1
MARKER, STEPS, FOLDS_FILE, INDEX = "outfold-run.json", "steps.jsonl", "folds.json", "index"
REFERENCES = "references.jsonl"
BASE, WARM = "base", "warm"

Row = dict[str, Any]


class Log(StrEnum):
    HISTORY = "history.jsonl"
    EPISODES = "episodes.jsonl"
    PROPOSALS = "proposals.jsonl"
    PREDICTIONS = "predictions.jsonl"


def is_run(path: Path) -> bool:
    return exists(Path(path) / MARKER)


class Run:
    def __init__(self, folder: Path) -> None:
        self.folder = Path(folder)
        if not is_run(self.folder):
            cause = f"it has no {MARKER}" if self.folder.exists() else "it does not exist"
            raise UserError(f"{folder} is not a run: {cause}.")
        try:
            self.marker: Row = json.loads((self.folder / MARKER).read_bytes())
            if self.marker["format"] > FORMAT_VERSION:
                raise UserError(
                    f"{folder} is a run of format {self.marker['format']}, and this outfold reads format "
                    f"{FORMAT_VERSION}. Upgrade outfold."
                )
            self.config = Config.model_validate(self.marker["config"])
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise UserError(f"{self.folder / MARKER} is damaged: {error}") from error
        self.steps: dict[str, Row] = {row["key"]: row for row in self._read(STEPS)}

    @cached_property
    def index(self) -> Index:
        return Index(self.folder / INDEX)

    @cached_property
    def folds(self) -> dict[str, int]:
        return json.loads((self.folder / FOLDS_FILE).read_bytes())

    @property
    def last_step(self) -> Row:
        """It holds the state of the whole run: how long each log is, and the newest version of each role."""
        return next(reversed(self.steps.values()), {"log_bytes": {}, "versions": {}})

    def rows(self, log: Log) -> Iterator[Row]:
        """The rows of a log, without those of a step that did not finish."""
        return self._read(log, self.last_step["log_bytes"].get(log, 0))

    def results(self, stage: str) -> list[Row]:
        return [step["result"] for step in self.steps.values() if step["stage"] == stage]

    def references(self) -> dict[str, str | None]:
        """The true answer to each question. Only a lab run has them, and it is given them after it has trained."""
        return {row["question"]: row["reference"] for row in self._read(REFERENCES)}

    def history(self) -> History:
        history = History()
        history.record(BASE, None, [])
        for row in self.rows(Log.HISTORY):
            history.record(row["version"], row["parent"], row["sources"])
        return history

    @property
    def checkpoints(self) -> list[str]:
        """The solvers that can be loaded, oldest first."""
        return [BASE, *(result["name"] for result in self.results("checkpoint"))]

    def checkpoint(self, name: str | None) -> str:
        """`name` if the run has it, or else the newest."""
        if name is not None and name not in self.checkpoints:
            raise UserError(f"{self.folder} has no checkpoint {name!r}. It has {', '.join(self.checkpoints)}.")
        if name is None and self.checkpoints == [BASE]:
            raise UserError(f"{self.folder} has no trained solver yet. Repeat its `outfold train` command to go on.")
        return name or self.checkpoints[-1]

    def checkpoint_path(self, name: str) -> Path:
        return self.folder / "checkpoints" / f"{name}.safetensors"

    def version_path(self, version: str) -> Path:
        return self.folder / "training" / f"{version}.safetensors"

    def _require_size(self, path: Path, size: int) -> int:
        """The size of a file that should hold at least this many bytes."""
        if (found := size_of(path) or 0) < size:
            raise UserError(f"{path} is damaged: it is missing, or shorter than the run recorded.")
        return found

    def _read(self, name: str, size: int | None = None) -> Iterator[Row]:
        path = self.folder / name
        if size == 0 or (size is None and not exists(path)):
            return
        if size is not None:
            self._require_size(path, size)
        with path.open("rb") as file:
            for number, line in enumerate(file, 1):
                if not line.endswith(b"\n"):  # torn by a kill
                    return
                try:
                    yield json.loads(line)
                except ValueError as error:
                    raise UserError(f"{path} is damaged at line {number}: {error}") from error
                if size is not None and (size := size - len(line)) <= 0:
                    return
