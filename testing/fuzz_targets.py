"""What must hold for any input to the parsers that we wrote. Each target takes text, in parts split by `~`.

Run one under atheris with `python testing/fuzz_targets.py TARGET -max_total_time=60`.
"""

import contextlib
import functools
import json
import logging
import re
import sys
import tempfile
from collections.abc import Callable
from itertools import cycle
from pathlib import Path
from typing import NamedTuple

if __name__ == "__main__":
    import atheris

    instrumented = atheris.instrument_imports(["tgi_launcher", "tgi_server"])
else:
    instrumented = contextlib.nullcontext()

with instrumented:
    import msgspec

    from byte_tokenizer import byte_tokenizer_json
    from tgi_launcher.cli import read_flags
    from tgi_server.config.arguments import read_settings
    from tgi_server.config.config import SETTING_GROUPS, Config, flag_name
    from tgi_server.config.tgi_options import OTHER_FLAGS
    from tgi_server.config.vllm_options import ALIASES, VLLM_FLAGS
    from tgi_server.entrypoints.http.anthropic import request as anthropic
    from tgi_server.entrypoints.http.anthropic.schema import ContentBlock, MessagesRequest
    from tgi_server.entrypoints.http.bodies import parse_json
    from tgi_server.entrypoints.http.openai.conversation import read_chat
    from tgi_server.entrypoints.http.openai.responses.request import read_request
    from tgi_server.entrypoints.http.openai.responses.schema import Item, ResponsesRequest
    from tgi_server.entrypoints.http.openai.schema import ChatRequest
    from tgi_server.frontend.answers.formats import (
        JSON_TYPES,
        AnswerFormat,
        Notation,
        PairFormat,
        ReasoningFormat,
        ToolCallFormat,
    )
    from tgi_server.frontend.answers.known_formats import FALLBACK_FORMAT, known_call_format
    from tgi_server.frontend.answers.parser import AnswerParser
    from tgi_server.frontend.answers.patterns import NAME
    from tgi_server.frontend.answers.special_tokens import SpecialTokens
    from tgi_server.frontend.answers.syntax import AnswerSyntax, Section
    from tgi_server.frontend.data_files.prompts_file import read_prompts
    from tgi_server.frontend.data_files.training_data import ExampleReader
    from tgi_server.frontend.detokenizer import StopMatcher
    from tgi_server.frontend.images import extract_images
    from tgi_server.frontend.options import Dialect, Options
    from tgi_server.frontend.tool_calls.tool_set import validate_tools
    from tgi_server.frontend.validation import Validator
    from tgi_server.protocol.errors import ConfigError, RequestError
    from tgi_server.protocol.messages import EngineInfo, TokenizerFiles

FORMATS = (
    FALLBACK_FORMAT,
    ToolCallFormat(first_headers=(f'{{"name": "{NAME}", "parameters": ',), footer="}"),
    known_call_format("<|tool_call_start|>".__eq__),
    ToolCallFormat(
        first_headers=(f"<calls><call={NAME}>",),
        later_headers=(f"<call={NAME}>",),
        footer="</call>",
        pairs=PairFormat(
            first="<key=",
            next="<key=",
            key_ends=dict.fromkeys(JSON_TYPES, ">"),
            value_end="</key>",
            padding="\n",
        ),
    ),
    ToolCallFormat(
        first_headers=(f"<call>{NAME}{{",),
        footer="}</call>",
        pairs=PairFormat(
            first="", next=",", key_ends=dict.fromkeys(JSON_TYPES, ":"), notation=Notation(True, "<q>")
        ),
    ),
)
MARKERS = (
    "<think>",
    "</think>",
    "<calls>",
    "<call=",
    "<call>",
    "</call>",
    "<key=",
    "</key>",
    "<q>",
    "<tool_call>[",
)
TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
SUFFIXES = (".txt", ".json", ".jsonl", ".csv", ".tsv")


class Target(NamedTuple):
    check: Callable[[str], None]
    words: tuple[str, ...]  # that its inputs are likely to be made of
    examples: tuple[str, ...]


def parts(text, count):
    return [*text.split("~", count - 1), *[""] * count][:count]


def pieces(text, rhythm):
    lengths = cycle([1 + ord(letter) % 7 for letter in rhythm] or [1])
    while text:
        yield text[: (length := next(lengths))]
        text = text[length:]


def stop_strings(text):
    rhythm, answer, *stops = parts(text, 5)
    matcher, released = StopMatcher(stops := list(filter(None, stops))), ""
    for piece in pieces(answer, rhythm):
        released += matcher.push(piece)
        if matcher.matched:
            break
    ends = (answer[:end] for end in range(len(answer) + 1))
    first = next((start for start in ends if start.endswith(tuple(stops))), None)
    wanted = answer if first is None else first[: -max(map(len, filter(first.endswith, stops)))]
    assert (released + matcher.flush(), bool(matcher.matched)) == (wanted, first is not None)


def tool_calls(text):
    """An answer comes back as it was written, and nonsense gives the same result however it is split."""
    rhythm, prose, name, value, nonsense = parts(re.sub("[\ud800-\udfff]", "", text), 5)
    form, tokens = FORMATS[len(rhythm) % len(FORMATS)], SpecialTokens("{}", ())
    schema = {"properties": {"text": {"type": "string"}, "list": {"type": "array"}, "any": {}}}
    try:
        offer = validate_tools(
            [{"function": {"name": each, "parameters": schema}} for each in (name, f"{name}_")]
        )
    except RequestError:
        return
    answer_format = AnswerFormat(calls=form, reasoning=ReasoningFormat("<think>", "</think>"))
    syntax = AnswerSyntax(answer_format, tokens, offer)

    def read(answer, cut=None):
        parser, cut = AnswerParser(syntax), cut or list(pieces(answer, rhythm))
        cut += [""] * (1 + len("".join(cut)) // 8)  # text after a call waits for the next token
        deltas = [parser.push_text(piece, is_last=at == len(cut)) for at, piece in enumerate(cut, 1)]
        streamed = "".join(each.arguments for delta in deltas for each in delta.calls)
        assert streamed == "".join(call.arguments for call in parser.calls)
        texts = ("".join(getattr(delta, part) for delta in deltas) for part in ("reasoning", "content"))
        return *texts, [(call.name, call.arguments) for call in parser.calls], parser.section

    assert read(prose + nonsense)[:3] == read("", [prose + nonsense])[:3]
    if (
        read(prose) != ("", prose, [], Section.TEXT)
        or any(each in prose + value for each in MARKERS)
        or name != name.strip()
        or "\x7f" in value  # llguidance's JSON has it only as an escape
    ):
        return
    arguments = {"text": value, "list": [{}, 1.5, None], "any": [value]}
    calls = [(each, json.dumps(arguments)) for each in offer.schemas][: 1 + len(form.later_headers)]
    thought, content, found, _ = read(f"<think>{value}</think>{prose}\n{form.write(calls, tokens)}")
    assert (thought.strip(), content.strip()) == (value.strip(), prose.strip())
    assert [(called, json.loads(written)) for called, written in found] == [
        (called, arguments) for called, _ in calls
    ]


@functools.cache
def validator():
    files = TokenizerFiles(tokenizer_json=byte_tokenizer_json(), chat_template=TEMPLATE, eos_ids=(0,))
    limits = {name: 9999 for name in EngineInfo.__struct_fields__ if name.startswith("max_")}
    names = dict.fromkeys(("model_id", "dtype", "device", "execution"), "")
    info = EngineInfo(vocab_size=256, tokenizer=files, **names, **limits)
    return Validator.for_engine(info, Config.from_settings(model_id="m"))


def tool_offers(text):
    """A chat with tools becomes a request, or is refused."""
    function, choice, call = parts(text, 3)
    turn = (
        f'{{"role": "assistant", "tool_calls": [{{"function": {{"name": "f", "arguments": {call or 0}}}}}]}}'
    )
    body = (
        f'{{"messages": [{{"role": "user", "content": "Hi"}}{f", {turn}" * bool(call)}], '
        f'"tools": [{{"function": {{{function}}}}}], "tool_choice": {choice or "null"}}}'
    )
    with contextlib.suppress(RequestError):
        chat = read_chat(parse_json(body.encode(errors="surrogateescape"), ChatRequest))
        validator().validate(1, chat, Options(), Dialect())


def responses_bodies(text):
    """A body of /v1/responses becomes a request, or is refused."""
    with contextlib.suppress(RequestError):
        body = parse_json(text.encode(errors="surrogateescape"), ResponsesRequest)
        chat, options, dialect = read_request(body)
        validator().validate(1, extract_images(chat, marker="")[0], options, dialect)


def messages_bodies(text):
    """A body of /v1/messages becomes a request, or is refused."""
    with contextlib.suppress(RequestError):
        body = parse_json(text.encode(errors="surrogateescape"), MessagesRequest)
        chat, _ = extract_images(anthropic.read_chat(body), marker="")
        validator().validate(1, chat, anthropic.read_options(body), anthropic.DIALECT)


def training_records(text):
    """They give examples with something to learn, or are refused."""
    with contextlib.suppress(RequestError):
        for example in ExampleReader(validator(), [0], 64, truncate=True).read(
            text.encode(errors="surrogateescape"), "f"
        ):
            assert example.learned
            assert all(0 < start < end <= len(example.token_ids) <= 64 for start, end in example.learned)


def flags(text):
    """They give settings that reach the children whole, or are refused."""
    arguments = [each for each in text.split("~") if not each.startswith(("-h", "--help", "-V", "--version"))]
    variables = dict(each.split("=", 1) for each in arguments if each[:1].isupper() and "=" in each)
    variables = {name: value.strip() for name, value in variables.items() if value.strip()}
    try:
        given = read_flags([each for each in arguments if not each[:1].isupper()])
        config = read_settings(given, {"MODEL_ID": "m"} | variables).config
    except ConfigError as error:
        # A mistyped flag is quoted, and may have the same letters as the key.
        is_only_the_key = variables.get("API_KEY", "").startswith("s3cret") and text.count("s3cret") == 1
        assert not is_only_the_key or "s3cret" not in str(error)  # noqa: PT017
    except SystemExit as error:  # `-eh` asks for help too
        assert error.code == 0  # noqa: PT017
    else:
        assert msgspec.json.decode(msgspec.json.encode(config), type=Config) == config


def prompt_files(text):
    """They give prompts that a request can carry, or are refused."""
    kind, content = parts(text, 2)
    with tempfile.NamedTemporaryFile(suffix=SUFFIXES[len(kind) % len(SUFFIXES)]) as file:
        Path(file.name).write_bytes(content.encode(errors="surrogateescape"))
        try:
            prompts = read_prompts(Path(file.name))
        except ConfigError:
            return
    assert all(prompts)
    json.dumps(prompts, ensure_ascii=False, allow_nan=False).encode()


_JSON = (*'{}[]:,"\\', "null", "true", "1", "-1", "1e999", "NaN", '""', "\\ud800", "\\u0000", "é", "\udcff")
_KEYWORDS = "name parameters arguments type object array properties required items enum $ref $defs anyOf"
_NAMES = (*SETTING_GROUPS, *OTHER_FLAGS, *ALIASES, *VLLM_FLAGS)
TARGETS = {
    "stop_strings": Target(stop_strings, ("a", "ab", "aab", "\n", "🦉"), ("1~aaab~aab~ab",)),
    "tool_calls": Target(
        tool_calls,
        (*_JSON, *MARKERS, "f", " ", "\n", "'", "(", ")", "=", ">", "text", "any", "True", "1"),
        (
            '~Well.~f~}"{~<tool_call>[{"name": "f", "arguments": {"a": [1, "b"]}}',
            '1~Well.~f~}"{~{"name": "f", "parameters": {}}',
            "12~Well.~f~it's~<|tool_call_start|>[f(text='a', any={'b': None})]",
            "123~Well.~f~a~<calls><call=f><key=any>\n[1]\n</key><key=text>a</key></call>",
            "1234~~f~a~<think>a</think><call>f{any:{b:<q>c<q>},text:<q>d<q>}</call>",
            "1234s\0\0\0a~~f~a~<call>f{any:{a:1,<q>b<q>:2,<q>cc<q>:3,<q>ddd<q>:4}}</call>",
            "1234~~f~a~a<call>[b<call>f{any:1}</call>c",
        ),
    ),
    "tool_offers": Target(
        tool_offers,
        (*_JSON, *(f'"{word}"' for word in _KEYWORDS.split()), '"name":"f",', '"parameters":{', '"#"'),
        ('"name":"f","parameters":{"properties":{"a":{"$ref":"#"}},"required":["a"]}~"required"~"{}"',),
    ),
    "responses_bodies": Target(
        responses_bodies,
        (*_JSON, *(f'"{name}":' for name in Item.__struct_fields__), "input_image", "item_reference"),
        (
            '{"input":[{"role":"developer","content":[{"type":"input_text","text":"a"}]},'
            '{"type":"reasoning","encrypted_content":"tgi1:YQ=="},{"type":"function_call","call_id":"1",'
            '"name":"f","arguments":"{}"},{"type":"function_call_output","call_id":"1","output":[]}]}',
            '{"input":"a","tools":[{"type":"namespace","name":"n","tools":[{"type":"function","name":"f"}]}],'
            '"tool_choice":{"type":"function","name":"n__f"},"text":{"format":{"type":"json_object"}}}',
        ),
    ),
    "messages_bodies": Target(
        messages_bodies,
        (*_JSON, *(f'"{name}":' for name in ContentBlock.__struct_fields__), "image", "document", "system"),
        (
            '{"max_tokens":9,"system":"a","messages":[{"role":"assistant","content":[{"type":"thinking",'
            '"signature":"tgi1:YQ=="},{"type":"tool_use","id":"1","name":"f","input":{}}]},{"role":"user",'
            '"content":[{"type":"tool_result","tool_use_id":"1","content":[{"type":"text","text":"a"}]}]}]}',
            '{"max_tokens":9,"messages":[{"role":"user","content":"a"}],"tools":[{"name":"f"}],'
            '"tool_choice":{"type":"any"},"thinking":{"type":"enabled","budget_tokens":1}}',
        ),
    ),
    "training_records": Target(
        training_records,
        (
            *_JSON,
            "\n",
            *(
                f'"{word}":'
                for word in ("role", "content", "weight", "tools", "tool_calls", "function", "input")
            ),
        ),
        (
            '{"messages": [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]}',
            '[{"prompt": "a", "completion": "b"}, {"instruction": "a", "output": "b"}]',
        ),
    ),
    "flags": Target(
        flags,
        (
            *(f"~{flag_name(name)}=" for name in _NAMES),
            *(f"~{name.upper()}=" for name in _NAMES),
            *(
                "0",
                "16",
                "-1",
                "1e9",
                "nan",
                "true",
                "٣",
                "²",
                "GiB",
                "http://",
                "[::1]",
                ",",
                "\udcff",
                "--",
            ),
        ),
        ("--port=80~-e~API_KEY=s3cret~--device-memory=9GiB~LOG_LEVEL=tgi=debug",),
    ),
    "prompt_files": Target(
        prompt_files,
        (
            *_JSON,
            "\n",
            "\r",
            ";",
            "\t",
            "\0",
            "\ufeff",
            "prompt",
            '"messages"',
            '"from"',
            '"value"',
            '"text"',
        ),
        (
            '1~[{"messages": [{"from": "human", "value": "a"}]}, "b"]',
            '12~{"text": "a"}',
            '123~id,prompt\n1,"a"',
        ),
    ),
}


def main():
    logging.disable()
    target = TARGETS[sys.argv[1]]
    with tempfile.TemporaryDirectory() as corpus, tempfile.NamedTemporaryFile("w") as words:
        for number, example in enumerate(target.examples):
            Path(corpus, str(number)).write_text(example)
        for word in (*target.words, "~"):
            print(
                '"' + "".join(f"\\x{byte:02x}" for byte in word.encode(errors="surrogateescape")) + '"',
                file=words,
            )
        words.flush()
        arguments = [
            sys.argv[0],
            corpus,
            f"-dict={words.name}",
            "-timeout=10",
            "-len_control=0",
            "-max_len=400",
            *sys.argv[2:],
        ]
        # As Python reads a command line, so that bytes which are not UTF-8 get through.
        atheris.Setup(arguments, lambda data: target.check(data.decode(errors="surrogateescape")))
        atheris.Fuzz()


if __name__ == "__main__":
    main()
