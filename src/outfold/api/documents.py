"""Look at a corpus without a model: inspect, index, search and split it."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from outfold import corpus as reader
from outfold.config import Config, CorpusSettings, override
from outfold.errors import UserError
from outfold.progress import Progress
from outfold.records import Passage
from outfold.retrieval import Index, is_index
from outfold.runs import Run, is_run

Settings = Mapping[str, Any] | None
NAMED_SKIPS = 10


def saved_index(path: Path) -> Index | None:
    """The index at `path`, or that of the run there."""
    return Run(path).index if is_run(path) else Index(path) if is_index(path) else None


def passages_of(corpus: Path, settings: CorpusSettings, progress: Progress) -> Iterator[Passage]:
    """Stream a corpus, and then say what was skipped. A missing path fails at once."""
    skipped: list[reader.Skipped] = []

    def reporting(passages: Iterable[Passage]) -> Iterator[Passage]:
        progress.stage("Reading passages", None)
        for passage in passages:
            progress.advance()
            yield passage
        report_skips(skipped, progress)

    return reporting(reader.read_passages(corpus, settings, skipped))


def report_skips(skipped: list[reader.Skipped], progress: Progress) -> None:
    for item in skipped[:NAMED_SKIPS]:
        progress.say(f"Skipped {item.path}: {item.reason}")
    if len(skipped) > NAMED_SKIPS:
        progress.say(f"{len(skipped) - NAMED_SKIPS} more were skipped. `outfold inspect` lists them all.")


@contextmanager
def opened_index(corpus: Path, settings: CorpusSettings, progress: Progress) -> Iterator[Index]:
    """A saved index, or a temporary one."""
    if (saved := saved_index(corpus)) is not None:
        yield saved
        return
    with TemporaryDirectory(prefix="outfold-") as folder:
        yield Index.build(passages_of(corpus, settings, progress), Path(folder) / "index")


def inspect(path: str | Path, *, settings: Settings = None) -> dict[str, Any]:
    """What would be read, and what skipped and why."""
    config = override(Config(), settings or {})
    if (saved := saved_index(Path(path))) is not None:
        return {"sources": len(saved.sources()), "passages": len(saved), "questions": 0, "skipped": []}
    return reader.inspect(Path(path), config.corpus)


def index(
    corpus: str | Path, out: str | Path, *, settings: Settings = None, progress: Progress | None = None
) -> dict[str, Any]:
    """Build an index once. It then serves as the corpus of any command."""
    config = override(Config(), settings or {})
    passages = saved_index(Path(corpus)) or passages_of(Path(corpus), config.corpus, progress or Progress())
    built = Index.build(passages, Path(out))
    return {"index": str(out), "sources": len(built.sources()), "passages": len(built)}


def search(
    corpus: str | Path, query: str, *, top_k: int = 3, settings: Settings = None, progress: Progress | None = None
) -> list[dict[str, Any]]:
    """The passages that an agent would get for this query, best first."""
    if not query.strip() or top_k < 1:
        raise UserError("The query is empty." if top_k >= 1 else f"top-k must be at least 1; got {top_k}.")
    with opened_index(Path(corpus), override(Config(), settings or {}).corpus, progress or Progress()) as opened:
        return [hit.passage.row() | {"score": hit.score} for hit in opened.search([query], top_k)[0]]


def folds(
    corpus: str | Path, *, seed: int | None = None, settings: Settings = None, progress: Progress | None = None
) -> dict[str, Any]:
    """The fold of each source as `train` would assign it, the groups kept whole, and the links that cross folds.

    For a run, with no seed given, only the folds that it uses.
    """
    from outfold.splitting import split_for  # it loads scipy, which the other commands here do without

    path = Path(corpus)
    if is_run(path) and seed is None:
        return {"folds": Run(path).folds}
    config = override(Config(), settings or {}, {} if seed is None else {"seed": seed})
    split = split_for(config, saved_index(path) or passages_of(path, config.corpus, progress or Progress()))
    crossing = [list(pair) for pair in split.crossing]
    return {"folds": split.folds, "groups": split.groups, "links": split.links, "crossing": crossing}
