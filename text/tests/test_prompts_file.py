import codecs
import json

import pytest

from tgi_protocol.errors import ConfigError
from tgi_text.prompts_file import read_prompts

CHAT = [{"role": "user", "content": "Hi"}]


@pytest.mark.parametrize(
    ("name", "content", "prompts"),
    [
        ("p.txt", codecs.BOM_UTF8 + b"one\r\n\r\n two \r\n", ["one", " two "]),
        ("p", "één\ntwee".encode("utf-16"), ["één", "twee"]),
        (
            "p.JSONL",
            b'"a\\nb"\n\n{"Inputs": "c"}\n' + json.dumps({"messages": CHAT}).encode(),
            ["a\nb", "c", CHAT],
        ),
        ("p.json", b'[{"prompt": "a"}, {"text": "b"}, "c"]', ["a", "b", "c"]),
        ("lines.json", b'{"prompt": "a"}\r\n{"prompt": "b"}', ["a", "b"]),
        (
            "sharegpt.json",
            b'[{"conversations": [{"from": "Human", "value": "Hi"}]}, {"conversations": []}]',
            [CHAT],
        ),
        ("p.csv", codecs.BOM_UTF8 + b'id,Prompt\r\n1,"a, ""b""\r\nc"\r\n,\r\n2,d', ['a, "b"\nc', "d"]),
        ("p.CSV", b"Exported on Monday\n\nid; Text \n1;a, b\n", ["a, b"]),
        ("p.tsv", "question\tanswer\né\tno\n".encode("utf-16"), ["é"]),
        ("p.csv", b"prompt\nOne, two\n", ["One, two"]),
    ],
)
def test_prompts_come_as_lines_json_or_csv(tmp_path, name, content, prompts):
    (tmp_path / name).write_bytes(content)
    assert read_prompts(tmp_path / name) == prompts


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("p.txt", b" \n", "is empty"),
        ("p.txt", b"caf\xe9", "not text in UTF-8"),
        ("p.jsonl", b'"a"\n{"query": "b"}', "line 2 must be a string"),
        ("p.jsonl", b'"a"\nb', "line 2 is not valid JSON"),
        ("p.jsonl", b'{"text": "\\ud800a"}', "line 1 has a lone surrogate"),
        ("p.json", b'[{"messages": [{"from": "human", "value": NaN}]}]', "entry 1 has .* NaN"),
        ("p.json", b"{}", "must hold a list"),
        ("p.csv", b"a,b\n1,2", "needs a header row"),
        ("p.csv", b"id,prompt\n1,a,b", "line 2 is not valid CSV"),
        ("p.csv", b'id,prompt\n1,"a\n2,b', "line 3 is not valid CSV"),
    ],
)
def test_wrong_prompts_are_refused(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ConfigError, match=message):
        read_prompts(tmp_path / name)
