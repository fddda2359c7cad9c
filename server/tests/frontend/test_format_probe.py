"""What is found from templates unlike the common ones, and how efforts and call ids reach a template."""

import pytest

from native_answers import LAMP, PING, TOOLS, families, native_answer
from sample_templates import real
from scripted_answers import QUESTION, family
from tgi_server.frontend.chat.renderer import Chat
from tgi_server.frontend.tool_calls.tool_set import validate_tools

ARGUMENTS = {"room": "a <b>", "level": 3, "on": True}


def template(call, thinking="", before_text=""):
    """Returns a template whose assistant writes `call` for each call, where `c` is the function."""
    return (
        "{{ tools | tojson if tools }}{% for m in messages %}<|turn|>{{ m.role }}\n"
        "{% if m.role == 'assistant' %}"
        f"{{% if m.reasoning_content %}}{thinking}{{% endif %}}"
        f"{{% if m.content %}}{before_text}{{% endif %}}"
        "{% endif %}{{ m.content }}{% for each in m.tool_calls or [] %}{% set c = each.function %}"
        f"{call}{{% endfor %}}<|close|>{{% endfor %}}"
        "{{ '<|turn|>assistant\n' if add_generation_prompt }}"
    )


def pairs(pair, separator=""):
    between = f"{{{{ '{separator}' if not loop.last }}}}"
    return f"{{% for k, v in c.arguments.items() %}}{pair}{between}{{% endfor %}}"


RAW = "{{ v if v is string else v | tojson }}"
INVENTED = {
    "a key in both tags": template("<use {{ c.name }}>" + pairs("<{{ k }}>" + RAW + "</{{ k }}>") + "</use>"),
    "a stated type and a numbered call": template(
        "<|use|>{{ loop.index }}:{{ c.name }}<|args|>"
        + pairs("<|key|>{{ k }} is {{ 'text' if v is string else 'data' }}<|is|>" + RAW + "<|over|>")
        + "<|used|>",
        "<|muse|>{{ m.reasoning_content }}<|mused|>",
    ),
    "the name twice, and a header for text": template(
        '<|to|>{{ c.name }}<|body|>{"tool": "{{ c.name }}", "input": {{ c.arguments | tojson }}}<|stop|>',
        "<|idea|>{{ m.reasoning_content }}<|stop|>",
        "<|say|>",
    ),
    "keywords in single quotes": template(
        "<py>{{ c.name }}(" + pairs('{{ k }}={{ "\'" ~ v ~ "\'" if v is string else v }}', ", ") + ")</py>",
        "Thinking:\n{{ m.reasoning_content }}\n[ANSWER]\n",
    ),
    "CDATA": template(
        '<f n="{{ c.name }}">'
        + pairs("<p n=\"{{ k }}\">{{ '<![CDATA[' ~ v ~ ']]>' if v is string and '<' in v else v }}</p>")
        + "</f>"
    ),
}


@pytest.mark.parametrize("name", INVENTED)
@pytest.mark.parametrize("required", [False, True])
def test_a_format_that_no_model_has_is_read_as_its_template_writes_it(name, required):
    invented, calls = family(name, INVENTED[name]), [("set_lamp", ARGUMENTS), PING]
    written = [{"function": {"name": called, "arguments": arguments}} for called, arguments in calls]
    for message in {"tool_calls": written}, {"content": "Yes."}:
        messages = [QUESTION, {"role": "assistant", "reasoning_content": "Hm.", **message}]
        text = invented.tokenizer.apply_chat_template(messages, tokenize=False).partition("assistant\n")[2]
        answer = invented.ask(TOOLS, {"required": required})
        assert answer.write(text, seed=0) == (not required or "content" not in message)
        if answer.output.finish_reason:
            wanted = ("", calls) if "tool_calls" in message else ("Yes.", [])
            assert answer.parts == ("Hm." if "Hm." in text else "", *wanted)


def test_a_format_that_cannot_be_read_back_is_replaced_and_taught():
    lossy = family("lossy", template("<use {{ c.name }}>{{ c.arguments.values() | join(' ') }}</use>"))
    answer = lossy.ask(TOOLS)
    assert answer.write(native_answer("Gemma-3.jinja", calls=[LAMP])[0])
    assert answer.calls == [LAMP]
    assert '<tool_call>[{"name": "tool name"' in answer.valid.prompt_text


@pytest.mark.parametrize(
    ("name", "effort", "shown", "budget"),
    [
        *(
            pytest.param(
                "gpt-oss.jinja", effort, f"Reasoning: {level}\n", budget, marks=real("gpt-oss.jinja").marks
            )
            for effort, level, budget in [
                ("none", "low", 0),
                ("minimal", "low", None),
                (None, "medium", None),
                ("xhigh", "high", None),
            ]
        ),
        *(
            pytest.param(name, effort, shown, budget, marks=real(name).marks)
            for name, effort, shown, budget in [
                ("DeepSeek-V3.1.jinja", None, "<think></think>", None),
                ("DeepSeek-R1.jinja", "none", "<think>\n", 0),
                ("Gemma-4.jinja", "medium", "<|think|>", None),
                ("Qwen2.5.jinja", "low", "assistant\n", None),
            ]
        ),
        ("reasoning and tools", "none", "</think>", None),
        ("reasoning and tools", "low", "assistant\n", 2048),
        ("reasoning and tools", "high", "assistant\n", None),
    ],
)
def test_an_effort_becomes_the_templates_own_setting_or_a_budget(name, effort, shown, budget):
    valid = family(name).ask(effort=effort).valid
    assert shown in valid.prompt_text
    assert (valid.syntax and valid.syntax.thinking_budget) == budget
    assert (valid.request.grammar is None) == (budget is None)


@pytest.mark.parametrize("name", families(["Mistral-Small-3.2.jinja", "Kimi-K2.jinja"]))
def test_a_call_has_the_id_that_its_model_expects_and_no_id_comes_twice(name):
    def ids(messages):
        answer = family(name).ask(TOOLS, messages=messages)
        assert answer.write(native_answer(name, calls=[PING, PING])[0])
        return [call.id for call in answer.output.calls]

    first = ids([QUESTION])
    assert first == (
        ["functions.ping:0", "functions.ping:1"] if "Kimi" in name else ["aB3dE6gH0", "aB3dE6gH1"]
    )
    calls = [{"id": each, "function": {"name": "ping", "arguments": {}}} for each in first]
    results = [{"role": "tool", "tool_call_id": each, "content": "Pong."} for each in first]
    messages = [QUESTION, {"role": "assistant", "tool_calls": calls}, *results]
    assert len({*first, *ids(messages)}) == 4
    assert family(name).renderer.render(Chat(messages, validate_tools(TOOLS))).count(first[1]) == 2
