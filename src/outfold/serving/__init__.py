"""A trained agent and its index, over HTTP."""
