"""The argument parser of every command: short help, and errors that suggest a fix and quote no secret."""

import argparse
import re
import sys
import textwrap
from collections.abc import Collection, Sequence
from difflib import get_close_matches
from itertools import pairwise, takewhile
from typing import Any, NoReturn

from tgi_server.config.config import flag_name, settings_tagged
from tgi_server.config.groups import Tag

_FLAG = re.compile(r"--[\w-]+", re.ASCII)
_KEY_FLAG = re.compile(r"--api-?key")
# A key that runs into its flag, as in --api-keyS3cret, is cut off. A slip such as --api-keys-fil is not.
_JOINED_KEY = re.compile(r"^(--api-?key)(?!s?(?:-?f[a-z]{1,4})?$).+")
_SIMILARITY = 0.7
_HELP_COLUMN = 36


def no_such_flag(flag: str, known: Collection[str]) -> str:
    """Says that a flag does not exist, and what was probably meant."""
    flag = _JOINED_KEY.sub(r"\1...", flag)
    typed = flag.lower()
    for name in settings_tagged(Tag.NO_FLAG):
        if typed == flag_name(name):
            return f"there is no flag {flag} (set the variable {name.upper()})"
    bare = {each.lstrip("-"): each for each in known if each.startswith("--")}
    word = typed.strip("-.")
    near = get_close_matches(word, bare, 1, _SIMILARITY) or [each for each in bare if word and word in each]
    return f"there is no flag {flag}" + (f" (did you mean {bare[near[0]]}?)" if near else "")


class _HelpFormatter(argparse.HelpFormatter):
    def __init__(self, prog: str) -> None:
        super().__init__(prog, max_help_position=_HELP_COLUMN)

    def _split_lines(self, text: str, width: int) -> list[str]:
        return textwrap.wrap(text, width, break_on_hyphens=False, break_long_words=False)

    def _fill_text(self, text: str, width: int, indent: str) -> str:
        """Keeps the text's own line breaks, and leaves its indented examples whole."""
        lines = [
            part
            for line in text.splitlines()
            for part in (self._split_lines(line, width - len(indent)) if line[:1].strip() else [line])
        ]
        return textwrap.indent("\n".join(lines), indent)


class CommandParser(argparse.ArgumentParser):
    """Takes underscores for a flag's dashes, but no abbreviations, which a new flag could break."""

    def __init__(self, **options: Any) -> None:
        super().__init__(formatter_class=_HelpFormatter, **options)
        self.allow_abbrev = False
        self._commands: Collection[str] = ()

    def add_subparsers(self, **options: Any) -> Any:
        commands = super().add_subparsers(prog=self.prog, **options)
        self._commands = commands.choices
        return commands

    def format_help(self) -> str:
        """Names only the required arguments in the usage line, as the flags follow in their groups."""
        words = ["%(prog)s"]
        for action in self._actions:
            name = str(action.metavar or action.dest.upper())
            if action.required:
                words += [*action.option_strings[:1], name]
            elif not action.option_strings:
                words.append(f"[{name}]")
        self.usage = self.usage or " ".join([*words, "[FLAGS]"])
        return super().format_help()

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        """Leaves nothing unknown. argparse also calls this on a subcommand's parser, which has its flags."""
        words = list(sys.argv[1:] if args is None else args)
        if self._commands:
            self._check_command(words)
        else:
            words = [self._with_dashes(word) for word in words]
            self._check_flags(words)
        flags, unknown = super().parse_known_args(words, namespace)
        if unknown:
            # The words are not quoted, as one of them may be a key.
            short = [word for word in unknown if re.fullmatch(r"-[a-zA-Z]{1,2}", word)]
            self.error(f"there is no flag {short[0]}" if short else "it has a value with no flag")
        return flags, unknown

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message}. See `{self.prog} --help`.\n")

    def _with_dashes(self, word: str) -> str:
        name, equals, value = word.partition("=")
        return name.replace("_", "-") + equals + value if _FLAG.fullmatch(name) else word

    def _check_command(self, words: Sequence[str]) -> None:
        if words and words[0] not in (*self._commands, *self._option_string_actions):
            near = get_close_matches(words[0], self._commands, 1)
            hint = f"did you mean {near[0]}?" if near else f"one of {', '.join(self._commands)}"
            self.error(f"the first word must be a command ({hint})")

    def _check_flags(self, words: Sequence[str]) -> None:
        """Looks for mistyped flags before argparse does, which would first report a required one missing."""
        known, problems = self._option_string_actions, []
        for before, word in pairwise(["", *takewhile("--".__ne__, words)]):
            name = word.partition("=")[0]
            is_value = " " in name or _KEY_FLAG.fullmatch(before)
            if (flag := _FLAG.match(name)) and name not in known and not is_value:
                problems.append(no_such_flag(name if flag[0] == name else f"{flag[0]}...", known))
        if problems:
            self.error(", and ".join(problems))
