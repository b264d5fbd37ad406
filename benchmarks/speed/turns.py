"""Runs processes by short turns, so that a busy host slows them alike. Each one's clock stops while it sleeps."""

import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, suppress
from ctypes import Structure, c_bool, c_double
from multiprocessing import get_context
from os import getpid

import psutil
import torch

TURN_SECONDS = 0.25


class Slot(Structure):
    """What a process shares with the one that gives the turns."""

    _fields_ = (("asleep_seconds", c_double), ("turns", c_double), ("waits", c_bool))


_slot = None  # this process's, if it takes turns


def clock():
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    while _slot:
        asleep, now = _slot.asleep_seconds, time.perf_counter()
        if asleep == _slot.asleep_seconds:  # or it slept between the two readings
            return now - asleep
    return time.perf_counter()


def start_together(turns=1):
    """Wait for the other process. A slower one asks for more turns, so that both end at about the same time."""
    if _slot:
        _slot.turns, _slot.waits = turns, True
        while _slot.waits:
            time.sleep(0.01)


def _take_turns(slot):
    global _slot
    _slot = slot


class _Side:
    def __init__(self, stack, call):
        context = get_context("spawn")
        self.slot = context.RawValue(Slot, 0, 1, False)
        pool = stack.enter_context(ProcessPoolExecutor(1, context, initializer=_take_turns, initargs=(self.slot,)))
        self.process = psutil.Process(pool.submit(getpid).result())
        stack.callback(self._wake)  # or it could never end
        self._sleep()
        self.future = pool.submit(*call)

    def take_turn(self):
        self.slot.asleep_seconds += time.perf_counter() - self.asleep_since
        self._wake()
        time.sleep(TURN_SECONDS * self.slot.turns)
        self._sleep()

    def _wake(self):
        with suppress(psutil.NoSuchProcess):  # its future says why
            self.process.resume()

    def _sleep(self):
        with suppress(psutil.NoSuchProcess):
            self.process.suspend()
        self.asleep_since = time.perf_counter()


def by_turns(*calls):
    """The result of each call, which is a function and its arguments."""
    with ExitStack() as stack:
        sides = [_Side(stack, call) for call in calls]
        while running := [side for side in sides if not side.future.done()]:
            if all(side.slot.waits for side in running):
                for side in running:
                    side.slot.waits = False
            for side in running:
                if not side.slot.waits:
                    side.take_turn()
        return [side.future.result() for side in sides]
