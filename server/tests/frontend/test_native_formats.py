"""Each family's thinking and tool calls, through the real grammar and parser."""

import json
import random

import jsonschema
import pytest

from native_answers import LAMP, NATIVE, PING, STEPS, THOUGHT, TOOLS, families, native_answer, tool
from sample_templates import REAL
from scripted_answers import QUESTION, family
from tgi_server.frontend.answers.syntax import Section
from tgi_server.frontend.chat.renderer import Chat
from tgi_server.frontend.options import Grammar
from tgi_server.frontend.tool_calls.tool_set import validate_tools

EVERY_FAMILY = pytest.mark.parametrize("name", families(NATIVE))
THINKERS = pytest.mark.parametrize("name", families(name for name in NATIVE if NATIVE[name].thinking))
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
JSON_FORMAT = Grammar("json", json.dumps(SCHEMA), "response_format")
REQUIRED = {"required": True}
NAMED = {"only": ["set_lamp"], "required": True, "parallel": False}


def ask(name, *arguments, plain_tags=True, **options):
    return family(name, plain_tags=plain_tags).ask(*arguments, effort="high", **options)


def test_every_real_template_has_its_native_answers():
    assert set(REAL) <= set(NATIVE)


@EVERY_FAMILY
@pytest.mark.parametrize("plain_tags", [True, False], ids=["tags as tokens", "tags as text"])
def test_thinking_text_and_calls_come_back_however_they_are_split(name, plain_tags):
    cases = [
        (None, "Let me see.", [LAMP, PING, STEPS]),
        (None, "", [STEPS]),
        (None, 'Use {"name": "Bob"}, [set] or <tool>, 🦉. It ends in <tool_', []),
        (REQUIRED, "", [PING, LAMP]),
        (NAMED, "", [LAMP]),
    ]
    for choice, text, calls in cases:
        written, parts = native_answer(name, THOUGHT, text, calls)
        # A format that a model is taught is always spelled in the usual tokens.
        for seed in (None, len(written)) if name != "Gemma-3.jinja" else (None,):
            answer = ask(name, TOOLS, choice, plain_tags=plain_tags)
            assert answer.write(written, seed), answer.output.raw_text
            assert answer.parts == parts


@EVERY_FAMILY
def test_the_grammar_refuses_what_the_schema_or_the_tool_choice_forbids(name):
    def allows(choice, text, *calls):
        return ask(name, TOOLS, choice).write(native_answer(name, THOUGHT, text, calls)[0])

    for arguments in ({"level": 1}, {"room": "a", "level": "high"}, {"room": "a", "colour": "red"}):
        assert not allows(None, "", ("set_lamp", arguments))
    assert not allows(None, "", ("set", {"steps": [{"say": "no time"}]}))
    assert not allows(REQUIRED, "No.")
    assert not allows(NAMED, "", PING)
    assert not (NATIVE[name].has_several_calls and allows(NAMED, "", LAMP, LAMP))


@EVERY_FAMILY
def test_whatever_the_grammar_allows_is_parsed_as_valid_calls(name):
    short = {"type": "string", "maxLength": 3}
    nested = {"type": "object", "properties": {"at": short}, "additionalProperties": False}
    tools = [
        tool("get", [], unit={"enum": ["none", "nu", None]}, on={"type": "boolean"}, n={"enum": [1, 2.5]}),
        tool("get_all", note=short, rows={"type": "array", "items": nested, "maxItems": 2}),
        tool("either", it={"anyOf": [short, {"type": "integer", "minimum": 10, "maximum": 99}]}),
    ]
    schemas = {each["function"]["name"]: each["function"]["parameters"] for each in tools}
    for seed in range(6):
        answer, rng = ask(name, tools, REQUIRED, thinking_token_budget=3), random.Random(seed)
        while answer.output.finish_reason is None:
            answer.push(rng.choice(answer.allowed()))
        assert answer.output.text == ""
        assert answer.calls
        for called, arguments in answer.calls:
            jsonschema.validate(arguments, schemas[called])


@EVERY_FAMILY
def test_a_response_format_binds_the_text_and_goes_with_tools(name):
    # The string has the text that would begin a call in an answer without a format.
    reply = json.dumps({"city": '[ping()] {"name": "ping", "parameters": {}}'})
    for tools, text, calls in ((None, reply, []), (TOOLS, reply, []), (TOOLS, "", [LAMP])):
        written, parts = native_answer(name, THOUGHT, text, calls)
        answer = ask(name, tools, grammar=JSON_FORMAT)
        assert answer.write(written), answer.output.raw_text
        assert answer.parts == parts
    assert not ask(name, TOOLS, grammar=JSON_FORMAT).write(native_answer(name, THOUGHT, "Paris")[0])
    answer = ask(name, grammar=Grammar("regex", "é{2}|no"))
    assert answer.write(native_answer(name, THOUGHT, "éé")[0])
    assert answer.output.text == "éé"


@THINKERS
@pytest.mark.parametrize("plain_tags", [True, False], ids=["tags as tokens", "tags as text"])
def test_a_call_or_a_stop_string_inside_a_thought_is_only_a_thought(name, plain_tags):
    calls = (
        NATIVE[name]
        .calls([("set_lamp", {"bad": 1})])
        .removesuffix("<|call|>")
        .removesuffix("<|tool_response>")
    )
    written, _ = native_answer(name, f"I could write {calls} here", "No need. STOP More")
    for tools in (None, TOOLS):
        answer = ask(name, tools, plain_tags=plain_tags, stop=("could", " STOP"))
        assert answer.write(written)
        assert (answer.output.text, answer.calls) == ("No need.", [])
        assert answer.output.reasoning.startswith("I could write ")
        assert answer.output.reasoning.endswith(" here")
        assert answer.output.raw_text.endswith("No need.")
        assert answer.output.stop_reason == " STOP"


@THINKERS
@pytest.mark.parametrize("plain_tags", [True, False], ids=["tags as tokens", "tags as text"])
@pytest.mark.parametrize("budget", [0, 7])
def test_a_budget_ends_the_thinking_and_the_answer_follows(name, plain_tags, budget):
    answer = ask(name, plain_tags=plain_tags, thinking_token_budget=budget)
    opening = NATIVE[name].thinking.partition("{}")[0].strip()
    for token_id in answer.family.encode(opening + "x" * budget):
        assert answer.push(token_id)
    assert len(answer.allowed()) == 1
    while answer.output._parser.section is Section.THINKING:
        answer.push(answer.allowed()[0])
    assert answer.write(NATIVE[name].text.format("So it is."))
    assert answer.parts == ("x" * budget, "So it is.", [])
    assert answer.output.reasoning_tokens == budget


@EVERY_FAMILY
def test_an_answer_that_is_cut_off_anywhere_gives_a_start_of_each_part(name):
    written, (thought, text, calls) = native_answer(name, "Hm.", "Yes.", [("set_lamp", {"room": "hall"})])
    token_ids, valid = family(name).encode(written), ask(name, TOOLS).valid
    whole = ask(name, TOOLS)
    assert whole.write(written)
    for count in range(1, len(token_ids)):
        answer = type(whole)(family(name), valid.with_request(grammar=None))
        for index, token_id in enumerate(token_ids[:count], 1):
            answer.push(token_id, "length" if index == count else None)
        assert answer.output.reasoning.startswith(thought) or thought.startswith(answer.output.reasoning)
        assert "room" not in answer.output.text + answer.output.reasoning
        assert answer.output.text.startswith(text) or not answer.output.calls
        assert [call.name for call in answer.output.calls] in ([], [calls[0][0]])


def history(calls, **fields):
    ids = [f"abcdefgh{index}" for index in range(len(calls))]
    written = [
        {"id": call_id, "type": "function", "function": {"name": called, "arguments": arguments}}
        for call_id, (called, arguments) in zip(ids, calls, strict=True)
    ]
    results = [{"role": "tool", "content": f"Result {each}.", "tool_call_id": each} for each in ids]
    return [{"role": "assistant", "content": "", "tool_calls": written, **fields}, *results]


# These templates list no tools, so the prompt gets them as text.
WITHOUT_TOOLS = ("DeepSeek-R1-Distill", "DeepSeek-R1", "DeepSeek-V3.1", "Gemma-3", "Phi-4-mini")


@EVERY_FAMILY
@pytest.mark.parametrize("thinks", [True, False])
def test_the_prompt_equals_that_of_transformers(name, thinks):
    messages = [
        {"role": "system", "content": "Obey."},
        QUESTION,
        {"role": "assistant", "content": "Well."},
        QUESTION,
    ]
    tools = None if name.removesuffix(".jinja") in WITHOUT_TOOLS else TOOLS
    if tools:
        fields = dict.fromkeys(("reasoning_content", "thinking"), THOUGHT)
        messages += history([LAMP], **({} if "Ministral" in name else fields))
    expected = family(name).tokenizer.apply_chat_template(
        messages, tools=tools, add_generation_prompt=True, enable_thinking=thinks, return_dict=True
    )
    valid = family(name).ask(tools, messages=messages, variables={"enable_thinking": thinks}).valid
    assert list(valid.request.prompt_ids) == expected["input_ids"]


@EVERY_FAMILY
def test_the_prompt_shows_every_tool_call_and_result_whatever_a_client_sends(name):
    calls = [("set_lamp", '{"room": "cellar"}'), ("set_lamp", '{"room": "attic"}'), ("ping", '{"cut": "of')]
    turn = json.loads(json.dumps(history(calls, content=None)).replace('"abcdefgh', '"toolu_01'))
    optional = {
        "anyOf": [{"type": "array", "items": {"$ref": "#/$defs/A"}}, {"type": "null"}],
        "default": None,
    }
    properties = {
        "a": optional,
        "b": {"type": ["string", "null"]},
        "c": {},
        "d": {"type": "array"},
        "e": True,
    }
    bare = {"name": "undescribed", "parameters": {"properties": properties, "$defs": {"A": {"enum": [1]}}}}
    tools = validate_tools([*TOOLS, {"function": bare}, {"function": {"name": "empty_one"}}])
    prompt = family(name).renderer.render(
        Chat([QUESTION, *turn, {"role": "user", "content": "Hurry."}], tools)
    )
    for part in (
        "Hurry.",
        "undescribed",
        "empty_one",
        "cellar",
        "attic",
        "abcdefgh0",
        "abcdefgh1",
        "abcdefgh2",
    ):
        assert part in prompt


@pytest.mark.parametrize(
    "name",
    families(
        ["reasoning and tools"]
        + [
            f"{each}.jinja"
            for each in ("DeepSeek-V3.2", "GLM-4.6", "Gemma-4", "MiniMax-M2", "Qwen3", "Qwen3.5")
        ]
        + ["Ministral-3-Reasoning.jinja", "gpt-oss.jinja"]
    ),
)
@pytest.mark.parametrize("field", ["reasoning_content", "reasoning", "thinking"])
def test_earlier_reasoning_reaches_the_template(name, field):
    messages = [QUESTION, *history([LAMP], content="One moment.", **{field: THOUGHT})]
    prompt = family(name).renderer.render(Chat(messages, validate_tools(TOOLS), reasoning_effort="high"))
    assert prompt.count(THOUGHT) == 1
    assert "One moment." in prompt


@pytest.mark.parametrize(
    "name",
    families(
        ["reasoning and tools", "Qwen3-Coder.jinja", "MiniMax-M2.jinja", "GLM-4.6.jinja", "Kimi-K2.jinja"]
    ),
)
@pytest.mark.parametrize("plain_tags", [True, False], ids=["tags as tokens", "tags as text"])
def test_text_may_stand_between_and_after_calls(name, plain_tags):
    first, second = native_answer(name, THOUGHT, "One.", [LAMP])[0], NATIVE[name].calls([PING, STEPS])
    for seed in (None, 1):
        answer = ask(name, TOOLS, plain_tags=plain_tags)
        assert answer.write(f"{first} Two.{second}\nThree.", seed)
        assert answer.parts[1:] == ("One. Two.\nThree.", [LAMP, PING, STEPS])
    answer = ask(name, TOOLS, plain_tags=plain_tags)
    assert answer.write(f"{first}\n")
    assert answer.output.text == "One."
    assert not ask(name, TOOLS).write(f"{first} Two.{second.replace('1.5', 'true')}")
