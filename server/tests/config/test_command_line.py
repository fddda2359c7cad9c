import sys

import pytest

from tgi_launcher.cli import read_flags
from tgi_server.entrypoints import cli
from tgi_server.protocol.errors import ConfigError


@pytest.fixture
def server_command(monkeypatch, capsys):
    def run(line):
        monkeypatch.setattr(sys, "argv", ["text-generation-server", *line.split()])
        with pytest.raises(SystemExit) as stop:
            cli.main()
        return stop.value.code, "".join(capsys.readouterr())

    monkeypatch.setattr(cli, "configure_logging", lambda: None)
    monkeypatch.setattr(cli, "collect_rarely", lambda: None)
    return run


@pytest.mark.parametrize(
    ("line", "advice"),
    [
        ("--max-totl-tokens 5", "no flag --max-totl-tokens (did you mean --max-total-tokens?)"),
        ("--tensor_paralel_size=2", "did you mean --tensor-parallel-size?"),
        ("--adapters a", "-adapter"),
        ("--pt-hpu-lazy-mode 1", "set the variable PT_HPU_LAZY_MODE"),
        ("--zzzz", "there is no flag --zzzz. "),
        ("--api-kye S3CRET", "did you mean --api-key?"),
        ("--apikey=S3CRET", "did you mean --api-key?"),
        ("--api-keyS3CRET", "did you mean --api-key?"),
        ("--api-key:S3CRET", "did you mean --api-key?"),
        ("--api-key --S3CRET", "expected one argument"),
        ("--api-key one S3CRET", "a value with no flag"),
        ("--port 1 -kS3CRET", "a value with no flag"),
    ],
)
def test_a_mistyped_flag_gets_advice_that_quotes_no_key(line, advice, server_command):
    with pytest.raises(ConfigError) as refusal:
        read_flags(line.split())
    status, output = server_command(f"plan {line}")
    assert status == 2
    for text in (str(refusal.value), output):
        assert advice in text
        assert "S3CRET" not in text
        assert "\n" not in text.strip()


@pytest.mark.parametrize(
    ("line", "advice"),
    [
        ("pln", "did you mean plan?"),
        ("--api-key S3CRET chat", "must be a command (one of chat, "),
        ("batch --inptu a --output b", "did you mean --input?"),
        ("chat --sytem a", "did you mean --system?"),
    ],
)
def test_the_commands_suggest_their_own_words(line, advice, server_command):
    assert advice in server_command(line)[1]


def test_a_value_may_start_with_dashes():
    flags = read_flags(["--api-key=--a_b", "--chat-template", "--a_b c"])
    assert (flags.api_key, flags.chat_template) == (["--a_b"], "--a_b c")


def test_help_starts_with_one_line_of_usage_and_has_groups(server_command):
    status, output = server_command("batch --help")
    assert status == 0
    assert output.startswith("usage: text-generation-server batch --input FILE --output FILE [FLAGS]\n\n")
    assert output.index("--config FILE") < output.index("\nmodel:\n") < output.index("--model-id MODEL")
