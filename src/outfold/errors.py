"""Failures that are shown to the user as a message, without a traceback."""

import time
from collections.abc import Callable
from pathlib import Path


class UserError(Exception):
    """The input or settings are at fault. The message names the cause and, where there is one, the fix."""


class ShortOfMemory(UserError):
    """A smaller batch may fit."""


class Outage(Exception):
    """Something the run depends on has failed. No score is recorded, and the same command resumes the run."""


def size_of(path: Path) -> int | None:
    """Its bytes, or None if nothing is there."""
    try:
        return path.stat().st_size
    except FileNotFoundError, NotADirectoryError:
        return None
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error


def exists(path: Path) -> bool:
    """`Path.exists` also says no when the disk fails to answer. Nothing may be deleted or overwritten on that word."""
    return size_of(path) is not None


def require_empty(folder: Path) -> None:
    if exists(folder) and (not folder.is_dir() or any(folder.iterdir())):
        raise UserError(f"{folder} already exists and is not an empty folder. Choose another, or remove it.")


def with_retries[Result](call: Callable[[], Result], what: str, attempts: int = 3, pause: float = 0.2) -> Result:
    """The result of `call`. If it keeps failing, an Outage that names `what`."""
    for attempt in range(attempts):
        try:
            return call()
        except UserError, Outage:
            raise
        except Exception as error:
            failure = error
            time.sleep(pause * 2**attempt * (attempt + 1 < attempts))
    raise Outage(f"{what} failed {attempts} times, last with {type(failure).__name__}: {failure}") from failure
