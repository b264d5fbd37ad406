"""Search over passages."""

from outfold.retrieval.index import Index, fingerprint, is_index

__all__ = ["Index", "fingerprint", "is_index"]
