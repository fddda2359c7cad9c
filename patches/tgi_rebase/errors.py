"""The error that a command prints as one line."""


class RebaseError(Exception):
    """The message names the cause and the fix."""
