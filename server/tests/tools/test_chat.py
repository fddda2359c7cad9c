"""`text-generation-server chat` against a real server, whose model recites what each test sets."""

import io
import os
import pty
import socket
import subprocess
import sys

import pytest

from reciter import serve_reciter
from tgi_server.entrypoints import cli

KEY = "the-right-key"
# The command's exit status also says whether it imported torch.
PROGRAM = "import sys; from tgi_server.entrypoints.cli import main; main(); sys.exit('torch' in sys.modules)"


@pytest.fixture(scope="module")
def server():
    with serve_reciter("reasoning and tools", "--api-key", KEY) as server:
        yield server


@pytest.fixture
def chat(server, monkeypatch, capsys):
    def run(*words, piped=b"", url=server.url):
        monkeypatch.setattr(sys, "argv", ["text-generation-server", "chat", "--url", url, *words])
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(piped)))
        try:
            status = cli.main()
        except SystemExit as stop:
            status = stop.code
        return status or 0, *capsys.readouterr()

    monkeypatch.setenv("API_KEY", KEY)
    monkeypatch.setattr(cli, "configure_logging", lambda: None)
    monkeypatch.setattr(cli, "collect_rarely", lambda: None)
    return run


def test_piped_input_gets_the_answer_alone_on_standard_output(server, chat):
    server.recite("<think>\nHm.\n</think>\n\nIt is é.")
    result = chat("Sum up:", "--system", "Be brief.", piped=b"one\ntwo\n", url=f"{server.url}/v1/")
    assert result == (0, "It is é.\n", "Thinking: Hm.\n\n")
    assert "Be brief." in server.prompts[-1]
    assert "Sum up:\n\none\ntwo<" in server.prompts[-1]


def test_a_model_cannot_drive_the_terminal(server, chat):
    server.recite("<think>\n\x1b[2J\n</think>\n\na\x1b]52;c;eA==\x07\rb\x9b\tc")
    assert chat("Hi") == (0, "a\\x1b]52;c;eA==\\x07b\\x9b\tc\n", "Thinking: \\x1b[2J\n\n")


def test_an_answer_that_is_cut_off_says_so(server, chat):
    server.recite("one two three four")
    status, _, notes = chat("Hi", "--max-tokens", "2")
    assert (status, notes) == (0, "The answer was cut off at the token limit.\n")


def test_each_failure_is_one_line_with_its_cause(server, chat):
    with socket.socket() as not_listening:
        not_listening.bind(("127.0.0.1", 0))
        failures = {
            "Cannot connect": chat("Hi", url=f"127.0.0.1:{not_listening.getsockname()[1]}"),
            "does not accept this API key": chat("Hi", "--api-key", "the-wrong-key"),
            "answered 404": chat("Hi", url=f"{server.url}/elsewhere"),
            "answered 422: Input validation error": chat("Hi", "--temperature", "-1"),
            "answered 413": chat(piped=b"a" * 20_000_000),
        }
    for cause, (status, answer, notes) in failures.items():
        assert (status, answer, notes.count("\n")) == (1, "", 1)
        assert cause in notes
    assert chat()[0] == chat("Hi", url="ftp://a")[0] == chat(piped=b"\xff")[0] == 2


@pytest.mark.release
def test_a_terminal_keeps_the_history_and_survives_ctrl_c(server):
    terminal, its_side = pty.openpty()
    variables = os.environ | {"API_KEY": KEY, "PORT": str(server.port), "TERM": "dumb"}
    # With a terminal of its own, the process gets SIGINT for a typed Ctrl-C.
    command = ["setsid", "--ctty", "--wait", sys.executable, "-c", PROGRAM, "chat"]
    process = subprocess.Popen(command, stdin=its_side, stdout=its_side, stderr=its_side, env=variables)
    os.close(its_side)

    def type_until(keys, expected):
        os.write(terminal, keys)
        shown = b""
        while expected not in shown:
            shown += os.read(terminal, 4096)
        return shown

    try:
        server.recite("<think>\nPrivate.\n</think>\n\nFirst.", "word " * 2000, "Third.", "Fourth.")
        type_until(b"", b"\n> ")
        assert b"\x1b[2mThinking: " in type_until(b"one\\\nmore\n", b"First.\r\n> ")
        type_until(b"two\n", b"word word")
        type_until(b"\x03", b"conversation.\r\n> ")
        type_until(b"three\n", b"Third.\r\n> ")
        history = server.prompts[-1]
        type_until(b"/clear\n", b"cleared.\r\n> ")
        type_until(b"four\n", b"Fourth.\r\n> ")
        os.write(terminal, b"\x04")
        assert process.wait(60) == 0
    finally:
        process.kill()
        os.close(terminal)
    assert all(text in history for text in ("one\nmore", "First.", "three"))
    assert not any(text in history for text in ("Private.", "two", "word"))
    assert "First." not in server.prompts[-1]
