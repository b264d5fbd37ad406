"""A BM25 index in a folder, with no server to start."""

import hashlib
import json
import math
import os
import shutil
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import repeat
from pathlib import Path

import psutil
import tantivy

from outfold.errors import UserError, require_empty
from outfold.records import Hit, Passage
from outfold.retrieval.terms import OTHER_LANGUAGES, passage_words, query_words, stemmer

FORMAT_VERSION = 1
MARKER = "outfold-index.json"
SOURCES = "sources.json"
VECTORS = "vectors"
WRITER_BYTES = 256_000_000
SCORE_DECIMALS = 4  # the order of a float sum depends on how the index is cut into segments
READ_PASSAGES = 4096
LARGE_PASSAGES = 50_000  # in a smaller index, a search is mostly Python, so threads and short cuts only slow it down
COMMON_SHARE = 0.03  # of the passages, that hold a common term
BM25_K1 = 1.2  # fixed in tantivy

_to_json = json.JSONEncoder(ensure_ascii=False).encode


def is_index(path: Path) -> bool:
    return (Path(path) / MARKER).is_file()


def fingerprint(passages: Iterable[Passage]) -> str:
    """A hash of the passages and their order. An index of the same passages has the same one."""
    digest = hashlib.sha256()
    for passage in passages:
        digest.update(_serialise(passage))
    return digest.hexdigest()


class Index:
    """Passages on disk, searched by title and text. The folder can be copied or moved."""

    def __init__(self, folder: Path) -> None:
        self.folder = Path(folder)
        if not is_index(self.folder):
            raise UserError(f"{folder} is not an index: it has no {MARKER}.")
        try:
            marker = json.loads((self.folder / MARKER).read_bytes())
            if marker["format"] > FORMAT_VERSION:
                raise UserError(
                    f"{folder} is an index of format {marker['format']}, and this outfold reads format "
                    f"{FORMAT_VERSION}. Upgrade outfold, or build the index again."
                )
            self.fingerprint: str = marker["fingerprint"]
            self._sources: list[str] = json.loads((self.folder / SOURCES).read_bytes())
            index = tantivy.Index.open(str(self.folder))
            index.config_reader(reload_policy="manual")  # the index never changes, so nothing need watch it
            self._searcher = index.searcher()
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise UserError(f"The index {folder} cannot be opened ({error}). Build it again.") from error
        self._schema = index.schema
        self._stemmer = stemmer(*OTHER_LANGUAGES, "english")  # in the order that passages go through

    @classmethod
    def build(cls, passages: Iterable[Passage], folder: Path) -> Index:
        """Index `passages` beside `folder`, then rename, so that `folder` holds a whole index or nothing."""
        require_empty(Path(folder))
        target = Path(folder).resolve()
        prefix = f".{target.name}.building-"
        partial = target.with_name(f"{prefix}{os.getpid()}")
        try:
            target.parent.mkdir(parents=True, exist_ok=True)
            _remove_abandoned(target.parent, prefix)
            partial.mkdir()
        except OSError as error:
            raise UserError(f"Cannot write an index at {folder}: {error.strerror}.") from error
        try:
            _write(passages, partial)
            partial.replace(target)
        except (OSError, ValueError) as error:
            if isinstance(error, ValueError) and "os error" not in str(error).lower():  # how tantivy reports one
                raise
            raise UserError(f"Cannot write an index at {folder}: {error}") from error
        finally:
            shutil.rmtree(partial, ignore_errors=True)
        return cls(target)

    def __len__(self) -> int:
        return self._searcher.num_docs

    def __iter__(self) -> Iterator[Passage]:
        for start in range(0, len(self), READ_PASSAGES):
            yield from self.between(start, start + READ_PASSAGES)

    def between(self, start: int, end: int) -> list[Passage]:
        """The passages from place `start` to just before `end`."""
        query = tantivy.Query.range_query(
            self._schema, "position", tantivy.FieldType.Unsigned, start, end - 1, use_inverted_index=True
        )
        return self._in_order(query, end - start)

    def __getitem__(self, position: int) -> Passage:
        """The passage at this place in the corpus."""
        query = tantivy.Query.term_query(self._schema, "position", position, index_option="basic")
        return self._passage(self._searcher.search(query, 1, count=False).hits[0][1])

    def sources(self) -> list[str]:
        """Every source id, sorted."""
        return list(self._sources)

    def passages(self, source: str) -> list[Passage]:
        """The passages of one source, in document order."""
        key = _source_key(source)
        count = self._searcher.doc_freq("source", key)
        if not count:
            return []
        return self._in_order(tantivy.Query.term_query(self._schema, "source", key, index_option="basic"), count)

    def _in_order(self, query: tantivy.Query, count: int) -> list[Passage]:
        found = self._searcher.search(query, count, count=False, order_by_field="position", order=tantivy.Order.Asc)
        return [self._passage(address) for _, address in found.hits]

    def search(self, queries: Sequence[str], k: int) -> list[list[Hit]]:
        """For each query, up to `k` passages that share a term with it: best first, ties in corpus order."""
        if isinstance(queries, str):
            raise TypeError("search takes a list of queries")
        terms = [tuple(sorted(set(self._stemmer.analyze(" ".join(query_words(query)))))) for query in queries]
        distinct = list(dict.fromkeys(terms))
        with ThreadPoolExecutor(os.cpu_count()) as pool:  # tantivy lets go of the interpreter while it searches
            apply = pool.map if len(self) >= LARGE_PASSAGES else map
            found = dict(zip(distinct, apply(self._search, distinct, repeat(min(k, len(self)))), strict=True))
        return [list(found[each]) for each in terms]

    def _search(self, terms: Sequence[str], k: int) -> list[Hit]:
        if not terms or k < 1:
            return []
        if len(self) >= LARGE_PASSAGES and (hits := self._search_by_rare_terms(terms, k)):
            return hits
        return self._best(tantivy.Query.boolean_query(self._any_of(terms)), k)

    def _search_by_rare_terms(self, terms: Sequence[str], k: int) -> list[Hit] | None:
        """Visits only passages that hold a rare term. None unless common terms alone could not score as high."""
        holders = {term: self._searcher.doc_freq("terms", term) for term in terms}
        common = [term for term in terms if holders[term] > COMMON_SHARE * len(self)]
        if not 0 < len(common) < len(terms):
            return None
        rare = tantivy.Query.boolean_query(self._any_of(term for term in terms if term not in common))
        hits = self._best(tantivy.Query.boolean_query([(tantivy.Occur.Must, rare), *self._any_of(common)]), k)
        ceiling = sum((BM25_K1 + 1) * math.log((len(self) + 1) / (holders[term] + 0.5)) for term in common)
        return hits if len(hits) == k and hits[-1].score > ceiling else None

    def _any_of(self, terms: Iterable[str]) -> list[tuple[tantivy.Occur, tantivy.Query]]:
        return [(tantivy.Occur.Should, tantivy.Query.term_query(self._schema, "terms", term, "freq")) for term in terms]

    def _best(self, query: tantivy.Query, k: int) -> list[Hit]:
        # Tantivy breaks ties by segment, which differs between builds, so fetch all that tie for the last place.
        limit = k + 8
        while True:
            found = self._searcher.search(query, limit, count=False).hits
            scores = [round(score, SCORE_DECIMALS) for score, _ in found]
            if len(found) < limit or scores[-1] < scores[k - 1]:
                break
            limit *= 8
        positions = self._searcher.fast_field_values("position", [address for _, address in found])
        best = sorted(range(len(found)), key=lambda i: (-scores[i], positions[i]))[:k]
        return [Hit(self._passage(found[i][1]), scores[i]) for i in best]

    def _passage(self, address: tantivy.DocAddress) -> Passage:
        source, title, text, *connections = json.loads(self._searcher.doc(address)["passage"][0])
        return Passage(source, title, text, *map(tuple, connections))


def _serialise(passage: Passage) -> bytes:
    fields: list[object] = [passage.source, passage.title, passage.text]
    if passage.keys or passage.links:
        fields += [passage.keys, passage.links]
    return _to_json(fields).encode(errors="surrogatepass")


def _source_key(source: str) -> str:
    """Tantivy drops long terms, and a source id can be any length."""
    return hashlib.blake2b(source.encode(errors="surrogatepass"), digest_size=12).hexdigest()


def _remove_abandoned(parent: Path, prefix: str) -> None:
    """Remove what killed builds of this index left behind."""
    for path in parent.iterdir():
        owner = path.name.removeprefix(prefix)
        is_partial = path.name.startswith(prefix) and owner.isdecimal()
        if is_partial and (int(owner) == os.getpid() or not psutil.pid_exists(int(owner))):
            shutil.rmtree(path)


def _write(passages: Iterable[Passage], folder: Path) -> None:
    schema = tantivy.SchemaBuilder()
    schema.add_text_field("terms", tokenizer_name="stemmer", index_option="freq")
    schema.add_text_field("source", tokenizer_name="raw", index_option="basic")
    schema.add_unsigned_field("position", indexed=True, fast=True)
    schema.add_bytes_field("passage", stored=True)
    index = tantivy.Index(schema.build(), path=str(folder))
    index.register_tokenizer("stemmer", stemmer("english"))
    writer = index.writer(WRITER_BYTES, num_threads=1)
    digest = hashlib.sha256()
    sources, other_stemmer = set(), stemmer(*OTHER_LANGUAGES)
    try:
        for position, passage in enumerate(passages):
            stored = _serialise(passage)
            document = tantivy.Document()
            document.add_text("terms", passage_words(f"{passage.title}\n{passage.text}", other_stemmer))
            document.add_text("source", _source_key(passage.source))
            document.add_unsigned("position", position)
            document.add_bytes("passage", stored)
            writer.add_document(document)
            digest.update(stored)
            sources.add(passage.source)
        if not sources:
            raise UserError("The corpus has no text to index. `outfold inspect` shows what was skipped, and why.")
        writer.commit()
    finally:
        writer.wait_merging_threads()
    (folder / SOURCES).write_text(json.dumps(sorted(sources)))
    (folder / MARKER).write_text(json.dumps({"format": FORMAT_VERSION, "fingerprint": digest.hexdigest()}) + "\n")
