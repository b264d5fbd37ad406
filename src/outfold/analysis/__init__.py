"""What can be said of a solver or a finished run."""
