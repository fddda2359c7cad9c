import codecs
import csv
import gzip
import io
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tgi_server.frontend.data_files.prompts_file import read_prompts
from tgi_server.protocol.errors import ConfigError

CHAT = [{"role": "user", "content": "Hi"}]
SORT = "Sort these: code, text, image"


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    folder = tmp_path_factory.mktemp("prompts")

    def read(name, content):
        content = content if isinstance(content, str | bytes) else json.dumps(content)
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return read_prompts(folder / name)

    return read


@pytest.mark.parametrize(
    ("name", "content", "prompts"),
    [
        ("p.txt", codecs.BOM_UTF8 + b"one\r\n\r\n two \r\n", ["one", " two"]),
        ("p", "één\ntwee".encode("utf-16"), ["één", "twee"]),
        ("p.txt", '"Hello"\n{name} says\n[INST] Hi', ['"Hello"', "{name} says", "[INST] Hi"]),
        ("p.txt", f"{SORT}\nb", [SORT, "b"]),
        ("p.JSONL", '"a\\nb"\n\n{"Inputs": "c"}\n' + json.dumps({"messages": CHAT}), ["a\nb", "c", CHAT]),
        ("p.json", [{"prompt": "a"}, {"text": "b"}, "c"], ["a", "b", "c"]),
        ("p.json", [{"conversations": [{"from": "Human", "value": "Hi"}]}, {"conversations": []}], [CHAT]),
        ("p.json", '{"prompt": "a"}\r\n\r\n{"prompt": "b"} \n', ["a", "b"]),
        ("p.json", {"prompt": "a"}, ["a"]),
        ("p.jsonl", '{\n  "prompt": "a"\n},\n{"prompt": "b"}{"prompt": "c"}', ["a", "b", "c"]),
        ("p.jsonl", f"{json.dumps(CHAT)}\n{json.dumps(CHAT)}", [CHAT, CHAT]),
        ("p.jsonl", '```jsonl\n{"prompt": "a"}\n```\n', ["a"]),
        ("p.txt", '{"prompt": "a"}\n{"prompt": "b"}', ["a", "b"]),
    ],
)
def test_prompts_come_as_lines_or_json(read, name, content, prompts):
    assert read(name, content) == prompts


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "windows-1252"])
@pytest.mark.parametrize(
    "text", ["é", "Hyvää päivää", "Où est l\u2019été ?", "€5 \u2013 “ok” ½", "„Gruß“ «\xa0été\xa0»"]
)
def test_short_western_text_is_decoded_in_every_format(read, encoding, text):
    files = {"p.txt": text, "p.csv": f"Nr;Prompt\r1;{text}\r", "p.json": f'{{"prompt": "{text}"}}'}
    assert [read(name, content.encode(encoding)) for name, content in files.items()] == [[text]] * 3


@pytest.mark.parametrize(
    "content",
    ["café".encode() + b" \x92", "Привет".encode("cp1251"), "你好吗".encode("gbk"), "Привет".encode()[:-1]],
    ids=["a stray byte", "Cyrillic", "Chinese", "cut short"],
)
def test_text_that_windows_1252_would_garble_is_refused(read, content):
    with pytest.raises(ConfigError, match=r"line 2 is not Windows-1252 either.*save it as UTF-8"):
        read("p.txt", b"Hello\n" + content)


@pytest.mark.parametrize(
    ("content", "prompts"),
    [
        (f"Nr;Prompt\n1;{SORT}\n2;b", [SORT, "b"]),
        (f"Prompt\na\n{SORT}\ntext\nb", ["a", SORT, "text", "b"]),
        ("Nr\tPrompt\n1\ta;text;b|input", ["a;text;b|input"]),
        ('id,Prompt\r\n1,"a, ""b""\r\nc"\r\n,\r\n2,d', ['a, "b"\nc', "d"]),
        ('prompt\nSay,"hello"\n', ['Say,"hello"']),
        (f"Exported on Monday\n\nid; Text \n1;{SORT} \n", [SORT]),
        ("Input\n\nid,prompt\n1,a", ["a"]),
        ("# Source: a, text\n# Day: 1\nprompt\na", ["a"]),
        ("sep=;\nprompt;id\na, b;1\n;\n", ["a, b"]),
        ('#, prompt,\n1, "a, b",\n#, prompt,\n2, c,', ["a, b", "c"]),
        ("```csv\nprompt,id\na,1\n```", ["a"]),
        ("instruction,input,output\nAdd,1 and 2,3\nGreet,,Hi", ["Add\n\n1 and 2", "Greet"]),
    ],
)
def test_every_row_of_a_table_is_a_prompt(read, content, prompts):
    assert read("p.CSV", content) == prompts


def test_excels_unicode_text_is_a_table(read):
    assert read("p.txt", "question\tanswer\r\né\tno\r\n".encode("utf-16")) == ["é"]


_WORDS = st.lists(st.sampled_from(["text", "prompt", "é", *',;|\t\n" ']), max_size=6).map("".join)


@given(
    st.lists(_WORDS.map(lambda text: f"a{text}z"), min_size=1, max_size=4),
    st.sampled_from(",;\t|"),
    st.sampled_from([["prompt"], ["Nr", "Prompt"], ["prompt", "id"]]),
)
def test_what_a_csv_writer_wrote_is_read_back(read, prompts, delimiter, header):
    rows = ([text if name.lower() == "prompt" else "1" for name in header] for text in prompts)
    csv.writer(file := io.StringIO(), delimiter=delimiter).writerows([header, *rows])
    assert read("p.csv", file.getvalue()) == prompts


def test_an_empty_prompt_is_reported_by_line(read, caplog):
    assert read("p.csv", "Nr;Prompt\n1;a\n2;\n;\n4;b\n") == ["a", "b"]
    assert "empty prompts, which are left out: line 3." in caplog.text


@pytest.mark.parametrize(
    ("record", "prompt"),
    [
        ({"instruction": "Add", "input": "1 and 2", "output": "3"}, "Add\n\n1 and 2"),
        ({"instruction": "Add one", "input": 0}, "Add one\n\n0"),
        ({"instruction": "Who?", "context": "Tom did.", "category": "qa"}, "Who?\n\nTom did."),
        (
            {"instruction": "Add", "input": "1", "text": "### Task: Add\n### Input: 1\n### Answer: 2"},
            "Add\n\n1",
        ),
        ({"prompt": "Q: Who?", "question": "Who?"}, "Q: Who?"),
        ({"prompt": "Hi", "messages": CHAT, "text": None}, CHAT),
        ({"prompt": CHAT}, CHAT),
        ({"prompt": "Hi", "system": "Be kind"}, [{"role": "system", "content": "Be kind"}, *CHAT]),
        (
            {"query": "Hi", "history": [["Hi", "Yes?"]]},
            [*CHAT, {"role": "assistant", "content": "Yes?"}, *CHAT],
        ),
    ],
)
def test_every_field_of_a_prompt_is_used(read, record, prompt):
    assert read("p.jsonl", record) == [prompt]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("p.txt", " \n", "is empty"),
        ("p.txt", "é\n".encode("utf-8-sig") + b"\xe9", "not text in UTF-8"),
        ("p.txt", "こんにちは、世界".encode("cp932"), "not text in UTF-8"),
        ("p.txt", "one".encode("utf-16-le"), "not text in UTF-8"),
        ("p.jsonl.gz", gzip.compress(b'"a"', mtime=0), "not text in UTF-8"),
        ("p.jsonl", '"a"\n{"frage": "b"}', 'line 2: it needs "prompt"'),
        ("p.jsonl", '"a"\nb', "line 2: it is not valid JSON"),
        ("p.json", '[\n"a",\n"b', "may be cut short"),
        ("p.jsonl", '{"text": "\\ud800a"}', "line 1: .* lone surrogate"),
        (
            "p.json",
            '["a", {"messages": [{"from": "human", "value": NaN}]}]',
            'entry 2 .* "content" must be text',
        ),
        ("p.jsonl", {"prompt": "a", "Prompt": "b"}, '"prompt" twice'),
        ("p.jsonl", {"prompt": "a", "context": "b"}, 'both "prompt" and "context"'),
        ("p.jsonl", {"question": "Which?", "choices": ["x", "y"]}, '"choices" is not supported'),
        ("p.jsonl", {"prompt": "a", "images": ["a.png"]}, '"images" is not supported'),
        ("p.jsonl", {"messages": CHAT, "tools": [{"name": "f"}]}, '"tools" is not supported'),
        ("p.jsonl", {"messages": [{"role": "user", "content": [{"type": "image"}]}]}, 'type "image"'),
        ("p.jsonl", {"messages": [{"from": "Tom", "value": "a"}]}, '"role" must be one of'),
        ("p.csv", "a,b\n1,2", "needs a header row"),
        ("p.csv", f"Nr;Frage\n1;{SORT}\n2;a, b, c", "needs a header row"),
        ("p.csv", "Frage\na\ntext\nb", "needs a header row"),
        ("p.csv", "prompt,Prompt\na,b", 'two columns named "prompt"'),
        ("p.csv", "id,prompt\n1,a,b", "line 2: it has more cells"),
        ("p.csv", 'id,prompt\n1,"a\n2,b', "line 2 is not valid CSV"),
    ],
)
def test_an_invalid_file_is_refused(read, name, content, message):
    with pytest.raises(ConfigError, match=message):
        read(name, content)
