"""A made-up world with known truth, and studies of the real loop in it."""
