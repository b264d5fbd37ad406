"""Split sources into folds, keeping together those that share text or a key, and most of those that are linked."""

from outfold.splitting.split import Split, split_for, split_sources

__all__ = ["Split", "split_for", "split_sources"]
