"""Find and open the files of a corpus."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Skipped:
    """A file, folder or part of a file that was not read."""

    path: str
    reason: str
