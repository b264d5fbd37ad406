"""A client for Search-R1's retrieval server."""

import os
from collections.abc import Sequence
from itertools import batched

import httpx
from pydantic import BaseModel, ValidationError

from outfold.records import Hit, Passage

KEY_VARIABLE = "OUTFOLD_SEARCH_KEY"
BATCH, TIMEOUT_SECONDS = 128, 120


class _Document(BaseModel):
    contents: str
    source: str | None = None  # `outfold serve` names it; Search-R1's ids number chunks, so there it is the title

    def passage(self) -> Passage:
        title, titled, text = self.contents.partition("\n")
        title, text = (title.strip().removeprefix('"').removesuffix('"'), text) if titled else ("", title)
        return Passage(self.source or title, title, text)


class _Entry(BaseModel):
    document: _Document
    score: float


class _Reply(BaseModel):
    result: list[list[_Entry]]


class RemoteRetriever:
    """It raises on any failure. The episode loop retries, and then stops the run."""

    def __init__(self, url: str) -> None:
        self.url, key = url.rstrip("/").removesuffix("/retrieve") + "/retrieve", os.environ.get(KEY_VARIABLE)
        self.client = httpx.Client(timeout=TIMEOUT_SECONDS, headers={"Authorization": f"Bearer {key}"} if key else {})

    def search(self, queries: Sequence[str], k: int) -> list[list[Hit]]:
        return [hits for batch in batched(queries, BATCH, strict=False) for hits in self._post(list(batch), k)]

    def _post(self, queries: list[str], k: int) -> list[list[Hit]]:
        try:
            # Search-R1's server fails without return_scores.
            response = self.client.post(self.url, json={"queries": queries, "topk": k, "return_scores": True})
        except httpx.HTTPError as error:
            raise ConnectionError(f"{self.url} did not answer ({type(error).__name__})") from error
        if not response.is_success:
            raise ConnectionError(f"{self.url} answered with status {response.status_code}")
        try:
            found = _Reply.model_validate_json(response.content).result
        except ValidationError as error:
            raise ConnectionError(f"{self.url} did not answer as Search-R1's server does") from error
        if len(found) != len(queries):
            raise ConnectionError(f"{self.url} gave {len(found)} lists of results for {len(queries)} queries")
        return [[Hit(entry.document.passage(), entry.score) for entry in entries[:k]] for entries in found]
