"""The error that the command prints as one line, without a traceback."""


class BenchmarkError(Exception):
    """Nothing can be measured. The message names the cause and, where there is one, the fix."""


def one_line(text: object, limit: int = 300) -> str:
    """Other programs' messages, such as a proxy's error page, can be any length."""
    line = " ".join(str(text).split())
    return line if len(line) <= limit else line[: limit - 3] + "..."


def last_line(log: str) -> str:
    return one_line(log.strip().rpartition("\n")[2])
