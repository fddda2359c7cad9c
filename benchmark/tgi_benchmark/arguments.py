"""The command line. The form without a subcommand is kept free for TGI's own options."""

import argparse
import os
from pathlib import Path
from urllib.parse import urlsplit

from tgi_benchmark.servers import DTYPES


def build_parser() -> argparse.ArgumentParser:
    # Abbreviations are off, so that a new flag can never break a script.
    parser = argparse.ArgumentParser(
        prog="text-generation-benchmark", description="Measure text generation servers.", allow_abbrev=False
    )
    modes = parser.add_subparsers(dest="mode", required=True)

    def add_mode(name: str, text: str) -> argparse.ArgumentParser:
        return modes.add_parser(name, help=text, description=text, allow_abbrev=False)

    serving = add_mode("serving", "measure a running OpenAI-style server")
    serving.add_argument("--url", type=_url, required=True, help="such as http://127.0.0.1:3000")
    serving.add_argument(
        "--tokenizer-name", dest="model", required=True, help="Hub id or local folder of the served model"
    )
    _add_shared_flags(serving)

    peers = add_mode("peers", "start and measure tgi-hpu and its peers in turn")
    peers.add_argument("--model-id", dest="model", required=True, help="Hub id or local folder of the model")
    peers.add_argument(
        "--peer-dtype", action="append", choices=DTYPES, help="a precision to try; repeatable (default: all)"
    )
    _add_shared_flags(peers)
    return parser


def _add_shared_flags(parser: argparse.ArgumentParser) -> None:
    for flag, default, text in (
        ("--streams", 16, "requests sent together in a run"),
        ("--input-tokens", 128, "tokens in each prompt"),
        ("--output-tokens", 128, "tokens in each answer"),
        ("--runs", 3, "measured runs, after one warm-up run"),
    ):
        parser.add_argument(
            flag, type=_count, default=default, metavar="N", help=f"{text} (default: {default})"
        )
    parser.add_argument("--seed", type=int, metavar="N", help="seed of the prompts (default: a new one)")
    parser.add_argument("--output", type=_writable_file, metavar="FILE", help="write the results as JSON")


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number of 1 or more, got {text!r}")
    return int(text)


def _url(text: str) -> str:
    try:
        parts = urlsplit(text)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return text
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"expected a URL such as http://127.0.0.1:3000, got {text!r}")


def _writable_file(text: str) -> Path:
    """Checked now, not after minutes of measuring."""
    path = Path(text)
    if (
        path.is_dir()
        or not path.parent.is_dir()
        or not os.access(path if path.exists() else path.parent, os.W_OK)
    ):
        raise argparse.ArgumentTypeError(f"cannot write {text!r}: name a file in a writable folder")
    return path
