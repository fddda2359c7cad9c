"""The chat command's flags, its conversation and its output."""

import argparse
import importlib
import os
import re
import signal
import sys
from contextlib import closing, suppress
from typing import Any, TextIO

from tgi_server.config import environment
from tgi_server.config.groups import ServerConfig
from tgi_server.config.parsers import parse_secret
from tgi_server.protocol.errors import ConfigError
from tgi_server.tools.chat.client import ChatClient, ChatError

# These could move the cursor, set the clipboard or reorder the line. Tabs and line feeds are kept.
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_DIM, _RESET = "\x1b[2m", "\x1b[0m"
_HELP = "/clear starts a new conversation, Ctrl-C stops an answer, and /exit or Ctrl-D leaves."
_FAILED = 1


def add_command(commands: Any) -> None:
    summary = "talk to a running server from the terminal"
    about = "Talk to a running server. Piped input is one message. Only the answer goes to standard output."
    parser = commands.add_parser("chat", help=summary, description=about, epilog=_HELP)
    text = "send this message, followed by any piped input, and exit after the answer"
    parser.add_argument("message", nargs="?", metavar="MESSAGE", help=text)
    text = f"the server (default: 127.0.0.1, on the port in PORT or else {ServerConfig().port})"
    parser.add_argument("--url", help=text)
    parser.add_argument("--api-key", metavar="KEY", help="the server's key (default: the variable API_KEY)")
    text = "a served model or LoRA adapter (default: the server's model)"
    parser.add_argument("--model", "--model-name", metavar="NAME", help=text)
    parser.add_argument("--system", "--system-prompt", metavar="TEXT", help="the system prompt")
    text = "maximum tokens in an answer (default: the server's)"
    parser.add_argument("--max-tokens", type=int, metavar="N", help=text)
    text = "sampling temperature, where 0 is greedy (default: the server's)"
    parser.add_argument("--temperature", type=float, metavar="X", help=text)
    parser.set_defaults(run=_run)


def _run(flags: argparse.Namespace) -> None:
    conversation = Conversation(_client(flags), flags.system)
    try:
        if sys.stdin.isatty() and flags.message is None:
            _talk(conversation)
        else:
            conversation.ask(_single_message(flags.message))
    except ChatError as error:
        _note(str(error))
        sys.exit(_FAILED)
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    except BrokenPipeError:
        os._exit(128 + signal.SIGPIPE)  # a normal exit would flush the closed pipe again


def _client(flags: argparse.Namespace) -> ChatClient:
    variables = environment.variables()
    url = flags.url or f"http://127.0.0.1:{variables.get('PORT', ServerConfig().port)}"
    try:
        key = parse_secret(text) if (text := flags.api_key or variables.get("API_KEY")) else None
    except ValueError as error:
        raise ConfigError(f"The API key cannot be used: {error}.") from None
    given = {name: getattr(flags, name) for name in ("model", "max_tokens", "temperature")}
    return ChatClient(url, key, {name: value for name, value in given.items() if value is not None})


def _single_message(message: str | None) -> str:
    try:
        piped = "" if sys.stdin.isatty() else sys.stdin.buffer.read().decode("utf-8-sig")
    except UnicodeError:
        raise ConfigError("The piped input is not text in UTF-8: convert it, as with iconv.") from None
    if not (text := "\n\n".join(filter(str.strip, [message or "", piped.rstrip("\r\n")]))):
        raise ConfigError("There is nothing to send: give a message, pipe one in, or run in a terminal.")
    return text


class Conversation:
    """Holds the history, and prints each answer as it arrives."""

    def __init__(self, client: ChatClient, system: str | None) -> None:
        self.client = client
        self._start = [{"role": "system", "content": system}] if system else []
        self.clear()

    def clear(self) -> None:
        self._messages = list(self._start)

    def ask(self, text: str) -> None:
        """Runs a turn. One that fails or is interrupted stays out of the history, and so does thinking."""
        messages, answer = [*self._messages, {"role": "user", "content": text}], ""
        thinking, output = _Block(sys.stderr, "Thinking: "), _Block(sys.stdout)
        with closing(thinking), closing(output), closing(self.client.stream(messages)) as pieces:
            for piece in pieces:
                thinking.write(piece.delta.reasoning_content or piece.delta.reasoning or "")
                if piece.delta.content:
                    thinking.close()
                    output.write(piece.delta.content)
                    answer += piece.delta.content
        if piece.finish_reason == "length":
            _note("The answer was cut off at the token limit.")
        self._messages = [*messages, {"role": "assistant", "content": answer}]


class _Block:
    """Writes a run of the model's text, and ends its last line. A block with a label is dimmed."""

    def __init__(self, stream: TextIO, label: str = "") -> None:
        self._stream = stream
        self._label = label
        self._is_dim = bool(label) and stream.isatty() and "NO_COLOR" not in environment.variables()
        self._last = ""

    def write(self, text: str) -> None:
        if text := _printable(text, self._stream):
            shown = text if self._last else self._label + text
            self._last = text
            print(f"{_DIM}{shown}{_RESET}" if self._is_dim else shown, end="", file=self._stream, flush=True)

    def close(self) -> None:
        if self._last:
            end = "" if self._last.endswith("\n") else "\n"
            self._last = ""
            print(end, end="\n" if self._label else "", file=self._stream, flush=True)


def _talk(conversation: Conversation) -> None:
    with suppress(ImportError):
        importlib.import_module("readline")  # it gives `input` line editing and the arrow keys
    _note(f"Chatting with {conversation.client.url}. {_HELP}")
    while (text := _read_message()) not in ("/exit", "/quit"):
        try:
            if text == "/clear":
                conversation.clear()
                _note("The conversation is cleared.")
            elif re.fullmatch(r"/[a-z?]+", text):
                _note(_HELP)
            elif text:
                conversation.ask(text)
        except ChatError as error:
            _note(str(error))
        except KeyboardInterrupt:
            _note("Stopped. This turn is left out of the conversation.")


def _read_message() -> str:
    """Reads a message, which goes on after a line that ends in a backslash."""
    try:
        lines = [input("> ")]
        while lines[-1].endswith("\\"):
            lines[-1:] = [lines[-1][:-1], input(". ")]
    except EOFError:
        print(file=sys.stderr)
        return "/exit"
    except KeyboardInterrupt:
        _note("\nCtrl-D or /exit leaves.")
        return ""
    return "\n".join(lines).strip()


def _note(text: str) -> None:
    print(_printable(text, sys.stderr), file=sys.stderr, flush=True)


def _printable(text: str, stream: TextIO) -> str:
    """Spells out control characters, even into a pipe, which may end at a terminal."""
    text = _CONTROLS.sub(lambda match: ascii(match[0])[1:-1], text.replace("\r", ""))
    encoding = stream.encoding or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)
