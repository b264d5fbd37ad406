"""The command line: parse, call the library, show the result."""

from outfold.cli.commands import main

__all__ = ["main"]
