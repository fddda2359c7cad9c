"""Compares the launcher's flags, defaults and choices, using the clap declarations of TGI's launcher."""

import argparse
import re
from collections.abc import Iterator

from tgi_rebase import RebaseError
from tgi_rebase.tgi.checkout import Checkout, Item
from tgi_server.config.arguments import add_flags, read_settings
from tgi_server.config.config import Config, flag_name
from tgi_server.config.tgi_options import OTHER_FLAGS
from tgi_server.protocol.errors import ConfigError

_FIELD = re.compile(r"#\[(?:clap|arg)\((.*?)\)\]\s*(?:#\[.*?\]\s*)*(?:pub )?(\w+): ([^,\n]+)", re.DOTALL)
_WORD_START = re.compile(r"(?<=[a-z0-9])(?=[A-Z])")


def read_flags(checkout: Checkout) -> Iterator[Item]:
    code = checkout.rust("launcher/src")
    if (arguments := _body(code, "struct Args")) is None:
        raise RebaseError(
            f"{checkout.root}/launcher/src has no `struct Args`: update {__name__} for the new source."
        )
    for options, name, kind in _FIELD.findall(arguments):
        flag = f"--{_option(options, 'long')}" if _option(options, "long") else flag_name(name)
        default = _option(options, "default_value")
        form = kind if default is None else f"{kind} = {default}"
        yield Item(f"flag {flag}", form, _gap(flag) or _default_gap(flag, default))
        for choice in _choices(code, kind):
            yield Item(f"flag {flag} {choice}", "", _gap(flag, choice))


def _body(code: str, head: str) -> str | None:
    match = re.search(rf"\b{re.escape(head)} \{{(.*?)^\}}", code, re.DOTALL | re.MULTILINE)
    return match and match[1]


def _option(options: str, name: str) -> str | None:
    match = re.search(rf'\b{name} = "([^"]*)"', options)
    return match and match[1]


def _choices(code: str, kind: str) -> Iterator[str]:
    variants = _body(code, "enum " + re.sub(r"^\w+<|>$", "", kind)) or ""
    for attributes, variant in re.findall(r"((?:#\[.*?\]\s*)*)([A-Z]\w*)\s*(?:,|$)", variants, re.DOTALL):
        yield _option(attributes, "name") or _WORD_START.sub("-", variant).lower()


def _gap(flag: str, value: str | None = None) -> str | None:
    name = flag.removeprefix("--").replace("-", "_")
    if name not in vars(_parse()):
        return "the launcher does not know it"
    if name in OTHER_FLAGS and OTHER_FLAGS[name].refused:
        return "the launcher refuses it"
    try:
        if value is not None:
            _configure(f"{flag}={value}")
    except ConfigError:
        return "the launcher refuses this value"
    return None


def _default_gap(flag: str, default: str | None) -> str | None:
    try:
        is_ours = default is None or _configure(f"{flag}={default}") == _configure()
    except ConfigError:
        return "the launcher refuses its default"
    return None if is_ours else "our default differs"


def _configure(*arguments: str) -> Config:
    return read_settings(_parse(*arguments), {"MODEL_ID": "any"}).config


def _parse(*arguments: str) -> argparse.Namespace:
    parser = argparse.ArgumentParser()
    add_flags(parser)
    return parser.parse_args(arguments)
