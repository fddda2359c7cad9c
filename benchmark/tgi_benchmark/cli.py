"""`text-generation-benchmark`."""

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


def main(argv: Sequence[str] | None = None) -> int:
    arguments = parse(sys.argv[1:] if argv is None else argv)
    # These unwind as Ctrl-C does, which stops a server that was started here. nohup ignores the second.
    stops = [each for each in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(each) != signal.SIG_IGN]
    previous_handlers = {each: signal.signal(each, signal.default_int_handler) for each in stops}
    try:
        report = MODES[arguments.mode](arguments)
        show_report(report)
        if getattr(arguments, "output", None):
            _store(report.to_json(), arguments.output)
        if arguments.html:
            _store(render_page(report).encode(), arguments.html)
    except (BenchmarkError, StartupError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)
    return 0 if report.passed else 1


def _store(content: bytes, path: Path) -> None:
    try:
        path.write_bytes(content)
    except OSError as error:
        raise BenchmarkError(f"Cannot write {path}: {error.strerror}.") from error
