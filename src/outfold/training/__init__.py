"""The method: warm start, then rounds of proposer updates, admission and solver updates."""
