"""The agents' search tool, over any retriever."""

from collections.abc import Sequence
from functools import partial
from typing import Protocol

from outfold.errors import with_retries
from outfold.records import Hit, Passage

Request = tuple[str, frozenset[str] | None]  # a query, and the sources that it is confined to, if any
DEPTHS = (1, 8, 64)  # in multiples of k: how far down the results a confined search looks, in turn


class Retriever(Protocol):
    def search(self, queries: Sequence[str], k: int) -> list[list[Hit]]: ...


def search(retriever: Retriever, requests: Sequence[Request], k: int) -> dict[Request, list[Passage]]:
    def fetch(wanted: Sequence[Request], count: int) -> list[list[Passage]]:
        results = retriever.search([query for query, _ in wanted], count)
        return [[hit.passage for hit in hits] for _, hits in zip(wanted, results, strict=True)]

    found: dict[Request, list[Passage]] = {}
    for depth in DEPTHS:
        if not requests:
            break
        results = dict(zip(requests, with_retries(partial(fetch, requests, depth * k), "Search"), strict=True))
        for (query, within), passages in results.items():
            found[query, within] = [passage for passage in passages if within is None or passage.source in within][:k]
        requests = [request for request in requests if len(found[request]) < k and len(results[request]) >= depth * k]
    return found
