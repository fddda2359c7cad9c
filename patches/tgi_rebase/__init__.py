"""The tool behind `make rebase`. It runs in a checkout, and is not installed with the server."""


class RebaseError(Exception):
    """An error that the tool prints as one line. The message gives the cause and the fix."""
