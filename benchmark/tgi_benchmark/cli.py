"""The entry point of `text-generation-benchmark`."""

import signal
import sys
from collections.abc import Sequence
from pathlib import Path

from tgi_benchmark.arguments import parse
from tgi_benchmark.display import show_report
from tgi_benchmark.errors import BenchmarkError
from tgi_benchmark.modes import MODES
from tgi_benchmark.page import render_page
from tgi_server.protocol.errors import StartupError

_TOO_NOISY = 3


def main(argv: Sequence[str] | None = None) -> int:
    arguments = parse(sys.argv[1:] if argv is None else argv)
    # Treat these like Ctrl-C, so that any server started here is stopped. Under nohup, SIGHUP stays ignored.
    stop_signals = [
        signum for signum in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(signum) != signal.SIG_IGN
    ]
    previous_handlers = {signum: signal.signal(signum, signal.default_int_handler) for signum in stop_signals}
    try:
        report = MODES[arguments.mode](arguments)
        show_report(report)
        if getattr(arguments, "output", None):
            _write_file(report.to_json(), arguments.output)
        if arguments.html:
            _write_file(render_page(report).encode(), arguments.html)
    except (BenchmarkError, StartupError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    finally:
        for signum, handler in previous_handlers.items():
            signal.signal(signum, handler)
    return 0 if report.passed else 1 if report.failed else _TOO_NOISY


def _write_file(content: bytes, path: Path) -> None:
    try:
        path.write_bytes(content)
    except OSError as error:
        raise BenchmarkError(f"Cannot write {path}: {error.strerror}.") from error
