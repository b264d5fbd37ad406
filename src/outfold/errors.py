"""Failures that are shown to the user as a message, without a traceback."""


class UserError(Exception):
    """The input or settings are at fault. The message names the cause and, where there is one, the fix."""


class Outage(Exception):
    """Something the run depends on has failed. No score is recorded, and the same command resumes the run."""
