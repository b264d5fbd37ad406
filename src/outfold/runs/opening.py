"""Claims a folder for training: starts a run in it, or checks that the one it holds is the one asked for."""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.metadata import version
from pathlib import Path
from platform import python_version

from filelock import FileLock, Timeout

from outfold.config import Config, flatten
from outfold.errors import UserError, exists
from outfold.runs.journal import write_durably
from outfold.runs.run import FOLDS_FILE, FORMAT_VERSION, INDEX, MARKER, Row, Run, is_run

LOCK, PARTIAL_MARKER = ".outfold.lock", ".outfold-run.partial"
LIBRARIES = ("outfold", "torch", "transformers", "safetensors", "tantivy")
# These change how much is done, where, or in what portions, but not what a step computes. A model may move, since
# its weights are checked.
FREE_TO_CHANGE = (
    "model",
    "rounds",
    "score_questions",
    "tensorboard",
    "agent.search_url",
    "engine.device",
    "engine.micro_batch_tokens",
    "engine.reuse_gib",
    "engine.rollout_groups",
    "engine.vllm_urls",
)


def require_available(folder: Path) -> None:
    if exists(folder) and not is_run(folder) and not _is_unstarted(folder):
        raise UserError(f"{folder} holds something other than a run. Choose a new or empty folder for --out.")


@contextmanager
def claimed(folder: Path) -> Iterator[None]:
    """Hold the folder's lock. If no run comes of it, leave the folder as it was."""
    require_available(folder)
    existed = folder.exists()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = FileLock(folder / LOCK, timeout=0)
        lock.acquire()
    except Timeout as error:
        raise UserError(f"Another process is training {folder}. Wait for it, or choose another --out.") from error
    except OSError as error:
        raise UserError(f"Cannot write a run at {folder}: {error.strerror}.") from error
    try:
        _clear_unstarted(folder)
        yield
    finally:
        _clear_unstarted(folder)
        lock.release()
        if not is_run(folder):
            (folder / LOCK).unlink(missing_ok=True)
            if not existed:
                with suppress(OSError):
                    folder.rmdir()


def _leftovers(folder: Path) -> list[Path]:
    """What starting a run writes before its marker."""
    paths = [folder / INDEX, folder / FOLDS_FILE, folder / PARTIAL_MARKER, *folder.glob(f".{INDEX}.building-*")]
    return [path for path in paths if path.exists()]


def _is_unstarted(folder: Path) -> bool:
    """Empty, or left by a kill while a run was being started. The lock file shows that those files are ours."""
    if not folder.is_dir():
        return False
    ours = {folder / LOCK, *_leftovers(folder)} if (folder / LOCK).exists() else set()
    return set(folder.iterdir()) <= ours


def _clear_unstarted(folder: Path) -> None:
    for path in [] if is_run(folder) else _leftovers(folder):
        shutil.rmtree(path) if path.is_dir() else path.unlink()


def start_run(folder: Path, config: Config, folds: dict[str, int], fingerprints: Row) -> None:
    """Make a run of a claimed folder that holds its index."""
    write_durably(folder / FOLDS_FILE, json.dumps(folds, indent=0).encode())
    versions = {"python": python_version()} | {name: version(name) for name in LIBRARIES}
    marker = {"format": FORMAT_VERSION, "config": config.model_dump(), "fingerprints": fingerprints}
    _write_marker(folder, marker | {"versions": versions})


def fork(source: Path, target: Path, config: Config) -> None:
    """Copy a run, to go on under other settings. Its finished steps must be those that they would have made."""
    partial = target.with_name(f".{target.name}.partial")
    shutil.rmtree(partial, ignore_errors=True)
    record_settings(Run(shutil.copytree(source, partial)), config)
    partial.replace(target)


def require_same_settings(run: Run, config: Config) -> None:
    stored = dict(flatten(run.config.model_dump()))
    changes = [
        f"{key} is {value!r}, but was {stored[key]!r}"
        for key, value in flatten(config.model_dump())
        if value != stored[key] and key not in FREE_TO_CHANGE
    ]
    if config.rounds < (begun := max((step["round"] for step in run.steps.values()), default=0)):
        changes.append(f"rounds is {config.rounds}, but round {begun} has begun")
    if changes:
        raise UserError(f"Cannot resume {run.folder}: {'; '.join(changes)}. Repeat its settings, or use a new --out.")


def require_same_input(run: Run, what: str, fingerprint: str | None) -> None:
    if run.marker["fingerprints"][what] != fingerprint:
        raise UserError(
            f"The {what} differs from the one that {run.folder} was started with. Restore it, or use a new --out."
        )


def record_settings(run: Run, config: Config) -> None:
    if config != run.config:
        _write_marker(run.folder, run.marker | {"config": config.model_dump()})


def _write_marker(folder: Path, marker: Row) -> None:
    write_durably(folder / PARTIAL_MARKER, json.dumps(marker, indent=2).encode() + b"\n")
    (folder / PARTIAL_MARKER).replace(folder / MARKER)
