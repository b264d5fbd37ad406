"""The search over an index that the settings ask for. Only dense search loads torch and faiss."""

from collections.abc import Callable
from importlib.util import find_spec
from typing import TYPE_CHECKING

from outfold.config import Config
from outfold.errors import UserError
from outfold.progress import Progress
from outfold.retrieval.index import Index

if TYPE_CHECKING:
    from outfold.retrieval.dense import DenseRetriever
    from outfold.retrieval.hybrid import HybridRetriever


def choose_search(config: Config, progress: Progress) -> Callable[[Index], Index | DenseRetriever | HybridRetriever]:
    """A function from an index to its retriever. Call this before building the index, since it checks the encoder."""
    kind = config.agent.retriever
    if kind == "bm25" or config.agent.search_url:
        return lambda index: index
    if find_spec("faiss") is None:
        raise UserError(f'agent.retriever={kind} needs the dense extra. Run `pip install ".[dense]"` in the project.')
    from outfold.retrieval.dense import DenseRetriever
    from outfold.retrieval.encoder import Encoder
    from outfold.retrieval.hybrid import HybridRetriever

    encoder = Encoder(config.agent.dense_model, config.engine)
    if kind == "dense":
        return lambda index: DenseRetriever(index, encoder, progress)
    return lambda index: HybridRetriever(DenseRetriever(index, encoder, progress))
