"""Guesses at what a policy will write next. Queries and answers mostly copy the context."""

MATCH, LENGTH = 4, 6


def continuation(ids: list[int]) -> list[int]:
    """What followed the last few ids when they first occurred, if they did."""
    tail, at = ids[-MATCH:], MATCH - 2
    while len(ids) > MATCH and (at := ids.index(tail[-1], at + 1)) < len(ids) - 1:
        if ids[at - MATCH + 1 : at + 1] == tail:
            return ids[at + 1 : at + 1 + LENGTH]
    return []


def rest_of(expected: list[int], written: list[int]) -> list[int]:
    """What `expected` goes on with, if all has gone as expected. The longer it has, the more is guessed."""
    at = len(written)
    return expected[at : 3 * at + LENGTH] if written == expected[:at] else []
