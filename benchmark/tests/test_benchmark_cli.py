import socket
import sys

import pytest
from tokenizers import Tokenizer, models, pre_tokenizers

from tgi_benchmark.cli import main


@pytest.fixture
def model(tmp_path):
    tokenizer = Tokenizer(models.WordLevel({"a": 0, "b": 1}, unk_token="a"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    return str(tmp_path)


def test_an_unreachable_url_is_one_line(model, capsys):
    with socket.socket() as not_listening:
        not_listening.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{not_listening.getsockname()[1]}"
        assert main(["serving", "--url", f"http://{address}", "--tokenizer-name", model]) == 1
    last_line = capsys.readouterr().err.splitlines()[-1]
    assert last_line.startswith("error: ")
    assert f"cannot connect to {address}" in last_line


def test_a_folder_without_a_tokenizer_is_one_line(tmp_path, capsys):
    assert main(["peers", "--model-id", str(tmp_path)]) == 1
    line = capsys.readouterr().err.splitlines()[-1]
    assert line.startswith(f"error: Cannot load tokenizer.json of {tmp_path}")


def test_a_missing_extra_gives_the_install_command_before_anything_starts(model, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "fastapi", None)
    assert main(["peers", "--model-id", model]) == 1
    line = capsys.readouterr().err.splitlines()[-1]
    assert 'pip install ".[benchmark]"' in line


@pytest.mark.parametrize(
    ("flag", "value"),
    [
        ("--url", "127.0.0.1:3000"),
        ("--url", "http://127.0.0.1:port"),
        ("--streams", "0"),
        ("--runs", "many"),
        ("--output", "no-such-folder/results.json"),
        ("--output", "."),
    ],
)
def test_a_bad_value_is_refused_by_name(flag, value, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["serving", flag, value])
    assert f"argument {flag}: " in capsys.readouterr().err


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("serving --url http://127.0.0.1:1", "give --tokenizer-name, or --prompts"),
        ("serving --url http://127.0.0.1:1 --prompts a.csv --input-tokens 5", "leave it out with --prompts"),
        ("serving --url http://127.0.0.1:1 --prompts a.csv --output a.csv", "would be overwritten"),
        ("compare old new --prompts a.csv", "a release needs --model-id"),
        ("compare old new --model-id m --runs 2", "--runs must be at least 3"),
    ],
)
def test_flags_that_do_not_go_together_are_refused(words, cause, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(words.split())
    assert cause in capsys.readouterr().err


def test_tgis_command_line_without_an_engine_names_the_socket(tmp_path, capsys):
    assert main(["--tokenizer-name", "m", "--master-shard-uds-path", str(tmp_path / "shard-0")]) == 1
    assert f"error: No engine answers at {tmp_path}/shard-0" in capsys.readouterr().err
