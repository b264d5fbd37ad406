"""How long work reports itself."""

from collections.abc import Iterable, Iterator


class Progress:
    """Shows nothing. Subclass it to follow a run."""

    def stage(self, label: str, total: int | None) -> None:
        """A stage begins. `total` is its number of units, where that is known."""

    def advance(self, units: int = 1) -> None:
        """Some units of the current stage are done."""

    def say(self, message: str) -> None:
        """Something that a person watching should know."""


def tracked[Item](items: Iterable[Item], progress: Progress, label: str, total: int | None) -> Iterator[Item]:
    """A stage with one unit for each item."""
    progress.stage(label, total)
    for item in items:
        progress.advance()
        yield item


def duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"
