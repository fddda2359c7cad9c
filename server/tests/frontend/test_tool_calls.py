"""Tests the tool prompt, grammar and parser, with templates modelled on those of the common families."""

import json
import random
from functools import cache

import jsonschema
import numpy as np
import pytest
from llguidance import LLMatcher, LLTokenizer
from msgspec.structs import replace
from tokenizers import AddedToken, Tokenizer

from sample_tokenizers import SMOLLM, files, reference
from tgi_server.frontend.chat.renderer import Chat, ChatRenderer
from tgi_server.frontend.options import Dialect, Options
from tgi_server.frontend.output_processor import OutputProcessor
from tgi_server.frontend.tokenizer import TextTokenizer
from tgi_server.frontend.tool_calls.tool_set import ToolError, validate_tools
from tgi_server.frontend.validation import Limits, Validator
from tgi_server.protocol.messages import Output, ScoredToken

END = 2


def tool(name, **properties):
    parameters = {"type": "object", "properties": properties, "required": list(properties)}
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


TOOLS = [
    tool("set_lamp", on={"type": "boolean"}),
    tool("set", note={"type": "string", "maxLength": 6}, at={"type": "object", "maxProperties": 0}),
    tool("ping"),
]
HI = [{"role": "user", "content": "Hi"}]
LAMP, NOTE = ("set_lamp", '{"on": true}'), ("set", '{"note": "}\\"{é", "at": {}}')


def template(calls):
    return (
        "{% if tools %}Tools: {{ tools | tojson }}\n{% endif %}{% for m in messages %}"
        "<|im_start|>{{ m.role }}\n{% if m.tool_calls %}" + calls + "{% else %}{{ m.content }}{% endif %}"
        "<|im_end|>{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )


def each_call(text, separator):
    return (
        "{% for c in m.tool_calls %}"
        + text
        + "{{ '' if loop.last else "
        + repr(separator)
        + " }}{% endfor %}"
    )


CALL = '{"name": "{{ c.function.name }}", "arguments": {{ c.function.arguments | tojson }}'
TAGGED = template(each_call("<tool_call>\n" + CALL + "}\n</tool_call>", "\n"))
TAGGED_TEXT = '<tool_call>\n{"name": "%s", "arguments": %s}\n</tool_call>'
# Each has a template, the tokens that its tokenizer adds, and the text of LAMP and, if it can, NOTE.
STYLES = {
    "no tools in the template": (
        None,
        (),
        '<tool_call>[{"name": "%s", "arguments": %s}, {"name": "%s", "arguments": %s}]</tool_call>',
    ),
    "tags as text": (TAGGED, (), f"{TAGGED_TEXT}\n{TAGGED_TEXT}"),
    "tags as tokens": (TAGGED, ("<tool_call>", "</tool_call>"), f"{TAGGED_TEXT}\n{TAGGED_TEXT}"),
    "a special token, then a list with ids": (
        template("[CALLS][" + each_call(CALL + ', "id": "{{ c.id }}"}', ", ") + "]"),
        (AddedToken("[CALLS]", special=True),),
        '[CALLS][{"name": "%s", "arguments": %s}, {"name": "%s", "arguments": %s}]',
    ),
    "one bare object": (
        template(
            "{% if m.tool_calls | length > 1 %}{{ raise_exception('one only') }}{% endif %}"
            + each_call(CALL.replace('"arguments"', '"parameters"') + "}", "")
        ),
        (),
        '{"name": "%s", "parameters": %s}',
    ),
    "arguments as text": (
        template(each_call("<call={{ c.function.name }}>{{ c.function.arguments }}</call>", "")),
        (),
        "<call=%s>%s</call><call=%s>%s</call>",
    ),
}
EACH_STYLE = pytest.mark.parametrize("style", STYLES)


@cache
def load_style(style):
    source, added, _ = STYLES[style]
    backend = Tokenizer.from_str(files(SMOLLM).tokenizer_json)
    backend.add_tokens(list(added))
    tokenizer_files = replace(
        files(SMOLLM), tokenizer_json=backend.to_str(), chat_template=source or files(SMOLLM).chat_template
    )
    sizes = {"max_input_tokens": 999, "max_total_tokens": 2000, "max_top_n_tokens": 0}
    limits = Limits(vocab_size=backend.get_vocab_size(), max_stop_sequences=4, **sizes)
    validator = Validator(
        TextTokenizer(tokenizer_files.tokenizer_json), ChatRenderer(tokenizer_files), limits
    )
    return validator, LLTokenizer(tokenizer_files.tokenizer_json, eos_token=END)


class FakeModel:
    """Replaces the model: it generates the tokens that a test gives it, if the grammar allows them."""

    def __init__(self, style, stop=(), **tool_options):
        validator, vocabulary = load_style(style)
        valid = validator.validate(
            1, Chat(HI, validate_tools(TOOLS, **tool_options)), Options(stop=stop), Dialect()
        )
        self.tokenizer = validator.tokenizer
        self.matcher = LLMatcher(vocabulary, valid.request.grammar, log_level=0)
        self.output = OutputProcessor(self.tokenizer, valid)

    def allowed(self):
        mask = np.frombuffer(self.matcher.compute_bitmask(), np.uint8)
        return np.flatnonzero(np.unpackbits(mask, bitorder="little")).tolist()

    def push(self, token_id):
        if not self.matcher.consume_token(token_id):
            return False
        reason = "eos_token" if token_id == END else None
        self.output.push(
            Output(request_id=1, token=ScoredToken(id=token_id, logprob=0), finish_reason=reason)
        )
        return True

    def write(self, text):
        return all(map(self.push, [*self.tokenizer.encode(text, add_special_tokens=False), END]))

    @property
    def calls(self):
        return [(call.name, call.arguments) for call in self.output.calls]


def written_calls(style):
    form = STYLES[style][2]
    calls = [LAMP, NOTE][: form.count("%s") // 2]
    return form % tuple(part for call in calls for part in call), calls


@EACH_STYLE
@pytest.mark.parametrize(("content", "required"), [("", True), ("", False), ("I will do it.\n", False)])
def test_calls_in_the_models_own_format_are_allowed_and_parsed(style, content, required):
    text, calls = written_calls(style)
    model = FakeModel(style, stop=("true",), required=required)
    assert model.write(content + text)
    assert model.output.text == content
    assert model.calls == calls
    deltas = [delta for piece in model.output.deltas for delta in piece.calls]
    for index, (_, arguments) in enumerate(calls):
        assert "".join(delta.arguments for delta in deltas if delta.index == index) == arguments
    assert len({call.id for call in model.output.calls}) == len(calls)


@EACH_STYLE
@pytest.mark.parametrize("content", ['Use {"name": "Bob"} or <tool>, 🦉.', "", " ", "It ends in <tool_"])
def test_any_text_is_allowed_unless_a_call_is_required(style, content):
    model = FakeModel(style)
    assert model.write(content)
    assert model.output.text == content
    assert model.calls == []
    assert not FakeModel(style, required=True).write(content)


@EACH_STYLE
def test_a_call_that_violates_the_schema_or_the_tool_choice_is_rejected(style):
    text, calls = written_calls(style)
    assert not FakeModel(style).write(text.replace("true", "7"))
    assert not FakeModel(style).write(text.replace("true", 'true, "extra": 1'))
    assert not FakeModel(style, only=["ping"], required=True).write(text)
    assert FakeModel(style, parallel=False).write(text) == (len(calls) == 1)


@EACH_STYLE
def test_whatever_the_grammar_allows_is_parsed_as_valid_calls(style):
    schemas = {each["function"]["name"]: each["function"]["parameters"] for each in TOOLS}
    names = set()
    for seed in range(24):
        model, rng = FakeModel(style, required=True), random.Random(seed)
        while model.output.finish_reason is None:
            assert model.push(rng.choice(model.allowed()))
        assert model.output.text == ""
        assert model.calls
        for name, arguments in model.calls:
            jsonschema.validate(json.loads(arguments), schemas[name])
            names.add(name)
    assert names == set(schemas)


def history(arguments):
    call = {"id": "abcdefghi", "type": "function", "function": {"name": "set_lamp", "arguments": arguments}}
    result = {"role": "tool", "content": "The lamp glows.", "tool_call_id": "abcdefghi"}
    return [*HI, {"role": "assistant", "tool_calls": [call]}, result]


@EACH_STYLE
def test_the_prompt_shows_the_tools_the_calls_and_their_results(style):
    render = load_style(style)[0].chat_renderer.render
    prompt = render(Chat(history(LAMP[1]), validate_tools(TOOLS, prompt="Be brief.")))
    for part in ('"maxLength": 6', LAMP[1], "The lamp glows.\n\nBe brief."):
        assert prompt.count(part.partition("\n")[0]) == 1
        assert part.rpartition("\n")[2] in prompt
    assert render(Chat(history({"on": True}))) == render(Chat(history(LAMP[1])))


def test_a_template_that_supports_tools_renders_as_in_transformers():
    messages = history({"on": True})
    expected = reference(SMOLLM).apply_chat_template(
        messages, tools=TOOLS, chat_template=TAGGED, tokenize=False, add_generation_prompt=True
    )
    assert (
        load_style("tags as text")[0].chat_renderer.render(Chat(history(LAMP[1]), validate_tools(TOOLS)))
        == expected
    )


@pytest.mark.parametrize(
    ("tools", "options", "cause"),
    [
        ([], {}, "`tools` is empty"),
        ([tool(f"t{index}") for index in range(129)], {}, "at most 128"),
        ([tool("a"), tool("a")], {}, "repeats the name 'a'"),
        ([tool('a"b')], {}, "without quotes"),
        ([{"type": "custom"}], {}, "of type `function`"),
        ([{"function": {"name": 5}}], {}, r"tools\[0\]` is malformed"),
        ([{"function": {"name": "a", "parameters": {"type": "string"}}}], {}, "of type `object`"),
        ([tool("a", b={"type": "teapot"})], {}, "teapot.*parameters of 'a'"),
        (TOOLS, {"only": ["set_fan"]}, "'set_fan', which is not in `tools`"),
    ],
)
def test_a_bad_tool_is_refused_with_its_cause(tools, options, cause):
    validator = load_style("tags as text")[0]
    with pytest.raises(ToolError, match=cause):
        validator.validate(1, Chat(HI, validate_tools(tools, **options)), Options(), Dialect())
