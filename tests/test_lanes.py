import time
from concurrent.futures import Future
from itertools import count

import pytest

from outfold.engine.lanes import in_lanes

pytestmark = pytest.mark.usefixtures("two_threads")


@pytest.mark.parametrize("size", [0, 1, 4, 5, 20])
def test_results_come_in_order(size):
    assert list(in_lanes(str, range(size), 2)) == list(map(str, range(size)))


def test_a_failure_stops_the_work_but_skips_no_item(monkeypatch):
    """A pass waits for the one before it, and would wait for ever if that one never ran."""
    begin, calls, started = Future.set_running_or_notify_cancel, count(), []

    def stall_the_second(future):
        if next(calls) == 1:
            time.sleep(0.2)
        return begin(future)

    def fail_the_first(item):
        started.append(item)
        time.sleep(0.02)
        if item == 0:
            raise MemoryError

    monkeypatch.setattr(Future, "set_running_or_notify_cancel", stall_the_second)
    with pytest.raises(MemoryError):
        list(in_lanes(fail_the_first, range(50), 2))
    assert sorted(started) == list(range(len(started)))
    assert 1 < len(started) < 10
