"""Tokens in, tokens out: sample, update, save. Knows nothing of questions or folds."""
