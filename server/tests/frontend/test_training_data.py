import json

import pytest

from sample_tokenizers import SMOLLM, files
from tgi_server.frontend.chat.renderer import ChatRenderer
from tgi_server.frontend.data_files.training_data import ExampleReader
from tgi_server.frontend.tokenizer import TextTokenizer
from tgi_server.frontend.validation import Limits, Validator
from tgi_server.protocol.errors import ValidationError

PAIR = {"prompt": "Één,", "completion": " two"}


def turns(*contents):
    return [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(contents)]


@pytest.fixture(scope="module")
def trained_text():
    """Returns a function that reads a file, and gives the text that each example is trained on."""
    tokenizer_files = files(SMOLLM)
    limits = Limits(
        vocab_size=49152, max_input_tokens=1, max_total_tokens=2, max_stop_sequences=0, max_top_n_tokens=0
    )
    validator = Validator(
        TextTokenizer(tokenizer_files.tokenizer_json), ChatRenderer(tokenizer_files), limits
    )

    def read(content, max_tokens=200, truncate=False):
        content = content if isinstance(content, bytes) else json.dumps(content).encode()
        return [
            [
                "".join(map(validator.tokenizer.token_text, each.token_ids[start:end]))
                for start, end in each.learned
            ]
            for each in ExampleReader(validator, [2], max_tokens, truncate).read(content, "training_file")
        ]

    return read


@pytest.mark.parametrize(
    ("record", "texts"),
    [
        (PAIR, [" two<|im_end|>"]),
        ({"messages": turns("a", "One", "b", "Two", "c")}, ["One<|im_end|>\n", "Two<|im_end|>\n"]),
        (
            {
                "Messages": [
                    *turns("a"),
                    {"Role": "Assistant", "content": "x", "weight": 0},
                    *turns("b", "Two"),
                ]
            },
            ["Two<|im_end|>\n"],
        ),
        ({"prompt": turns("a", "x", "b"), "completion": turns("", "Two")[1:]}, ["Two<|im_end|>\n"]),
        ({"instruction": "Count", "input": None, "output": "One"}, ["One<|im_end|>\n"]),
    ],
)
def test_only_the_answers_are_trained_on(trained_text, record, texts):
    assert trained_text(record) == [texts]


LINE = json.dumps(PAIR, ensure_ascii=False)


@pytest.mark.parametrize(
    "content",
    [
        f"{LINE}\r\n\r\n{LINE}\r\n".encode("utf-8-sig"),
        f"{LINE}\n{LINE}".encode("utf-16"),
        json.dumps([PAIR, PAIR], indent=2).encode(),
        b'prompt, completion\n"a, b",  two\n5" wide, " two"\n',
        f"{LINE}\n{LINE}".encode("windows-1252"),
        "Prompt;Completion\r\nÉén,; two\r\nÉén,; two\r\n".encode("windows-1252"),
        f"{json.dumps(PAIR, indent=2)}\r{LINE}".encode(),
    ],
)
def test_common_encodings_and_formats_are_read(trained_text, content):
    assert trained_text(content) == [[" two<|im_end|>"]] * 2


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"\n", "has no record"),
        (b"PAR1\x15\x04", "not text in UTF-8"),
        (
            f"{LINE}\n\n3\n{LINE}\n{{".encode(),
            "line 3: a record must be an object.*; line 5: it is not valid JSON",
        ),
        (json.dumps([PAIR, {"frage": "a"}], indent=1).encode(), r"entry 2 \(line 6\): its prompt is"),
        ({"messages": turns("a")}, "no answer"),
        ({"messages": [{"role": "Tom", "content": "a"}]}, '"role" must be one of'),
        ({"messages": turns("a", None)}, '"content" must be text'),
        ({"messages": [*turns("a"), {"role": "assistant", "tool_calls": [1]}]}, "tool_calls"),
        ({"prompt": "\ud800", "completion": "a"}, "line 1: .*Unicode"),
        ({"instruction": "a"}, 'answer is empty or missing: give .*"output"'),
    ],
)
def test_a_bad_record_is_reported_by_line(trained_text, content, message):
    with pytest.raises(ValidationError, match=message):
        trained_text(content)


def test_a_long_example_is_truncated_only_on_request(trained_text):
    record = {"prompt": "a b", "completion": " c d e"}
    with pytest.raises(ValidationError, match="6 tokens, and --max-training-tokens is 4"):
        trained_text(record, 4)
    assert trained_text(record, 4, truncate=True) == [[" c d"]]
    with pytest.raises(ValidationError, match="no token to learn"):
        trained_text(record, 2, truncate=True)
