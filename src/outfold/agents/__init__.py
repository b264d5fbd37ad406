"""One multi-turn episode loop, and the proposer and solver that act in it."""
