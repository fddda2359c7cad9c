"""The benchmark's error type, and helpers that shorten other programs' messages."""


class BenchmarkError(Exception):
    """A failure that the command prints as one line. The message gives the cause and any fix."""


def one_line(text: object, limit: int = 300) -> str:
    """Collapses a message, such as a proxy's error page, to one line of at most `limit` characters."""
    line = " ".join(str(text).split())
    return line if len(line) <= limit else line[: limit - 3] + "..."


def last_line(log: str) -> str:
    return one_line(log.strip().rpartition("\n")[2])
