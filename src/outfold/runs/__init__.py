"""The run directory: how it is read, created and written."""

from outfold.runs.journal import Journal
from outfold.runs.run import BASE, WARM, Log, Row, Run, is_run

__all__ = ["BASE", "WARM", "Journal", "Log", "Row", "Run", "is_run"]
