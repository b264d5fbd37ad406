"""Progress on stderr: a bar with the time left in a terminal, and plain lines in a log."""

import re
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

from rich import progress as bars
from rich.console import Console

from outfold.progress import Progress, duration

LINE_SECONDS = 30
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def printable(text: str) -> str:
    """A document must not be able to send commands to the terminal."""
    return _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], text)


class Lines(Progress):
    def stage(self, label: str, total: int | None) -> None:
        self.label, self.total, self.done = label, total, 0
        self.started = self.shown = time.monotonic()
        if total is not None:
            self.say(f"{label} ({total})")

    def advance(self, units: int = 1) -> None:
        self.done += units
        if (now := time.monotonic()) - self.shown < LINE_SECONDS or not self.done:
            return
        self.shown = now
        if self.total is None:
            self.say(f"{self.label}: {self.done}")
        elif self.done < self.total:
            left = (now - self.started) * (self.total - self.done) / self.done
            self.say(f"{self.label}: {self.done} of {self.total}, {duration(left)} left")

    def say(self, message: str) -> None:
        print(printable(message), file=sys.stderr, flush=True)


class Bars(Progress):
    def __init__(self) -> None:
        self.bars = bars.Progress(
            bars.TextColumn("{task.description}", markup=False),
            bars.BarColumn(),
            bars.MofNCompleteColumn(),
            bars.TimeRemainingColumn(),
            console=Console(stderr=True),
            transient=True,
            redirect_stdout=False,
            refresh_per_second=2,
            speed_estimate_period=600,
        )
        self.task = self.bars.add_task("Starting", total=None)

    def stage(self, label: str, total: int | None) -> None:
        self.bars.remove_task(self.task)
        self.task = self.bars.add_task(label, total=total)
        self.bars.advance(self.task, 0)  # a first sample, so that one step is enough for an estimate

    def advance(self, units: int = 1) -> None:
        self.bars.advance(self.task, units)

    def say(self, message: str) -> None:
        self.bars.console.print(printable(message), markup=False, highlight=False, emoji=False)


@contextmanager
def shown() -> Iterator[Progress]:
    if not sys.stderr.isatty():
        yield Lines()
        return
    progress = Bars()
    with progress.bars:
        yield progress
