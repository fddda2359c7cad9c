"""Answers as each family writes them. They are written out here, and not made by a template."""

import json
from typing import NamedTuple

from sample_templates import real


def tool(name, required=None, **properties):
    described = {key: {"description": f"The {key}.", **schema} for key, schema in properties.items()}
    required = list(properties) if required is None else required
    parameters = {"type": "object", "properties": described, "required": required}
    return {
        "type": "function",
        "function": {"name": name, "description": "A tool.", "parameters": parameters},
    }


STRING, INTEGER = {"type": "string"}, {"type": "integer"}
STEP = {"type": "object", "properties": {"at": {"type": "number"}, "say": STRING}, "required": ["at"]}
TOOLS = [
    tool("set_lamp", ["room"], room=STRING, level=INTEGER, on={"type": "boolean"}, code=STRING),
    tool("set", steps={"type": "array", "items": STEP}),
    tool("ping"),
]
# The keys are not in the schema's order, and `code` is a string that looks like a number.
LAMP = "set_lamp", {"code": "42", "level": -3, "on": True, "room": ' a "big", <b>\\hall\n🦉 }]) é '}
STEPS = "set", {"steps": [{"at": 1.5, "say": "it's"}, {"at": 2}]}
PING = "ping", {}
THOUGHT = "The user wants light.\n\nSo: set_lamp, é."


def _json(value):
    return json.dumps(value, ensure_ascii=False)


def _raw(value):
    return value if isinstance(value, str) else _json(value)


def _gemma(value):
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_gemma(each)}" for key, each in value.items()) + "}"
    if isinstance(value, list):
        return f"[{','.join(map(_gemma, value))}]"
    return f'<|"|>{value}<|"|>' if isinstance(value, str) else _json(value)


def _joined(write_call, separator="", before="", after=""):
    def write(calls):
        return before + separator.join(write_call(*call, index) for index, call in enumerate(calls)) + after

    return write


def _pairs(arguments, write_pair):
    return "".join(write_pair(key, value) for key, value in arguments.items())


def _object(name, arguments, _):
    return _json({"name": name, "arguments": arguments})


def _deepseek(call):
    write = _joined(
        lambda *each: f"<|tool▁call▁begin|>{call(*each)}<|tool▁call▁end|>",
        "",
        "<|tool▁calls▁begin|>",
        "<|tool▁calls▁end|>",
    )
    return lambda calls: write(calls).replace("|", "\uff5c")


def _dsml_call(name, arguments, _):
    def pair(key, value):
        return (
            f'<§parameter name="{key}" string="{_json(isinstance(value, str))}">{_raw(value)}</§parameter>\n'
        )

    return f'<§invoke name="{name}">\n{_pairs(arguments, pair)}</§invoke>\n'


def _qwen_xml_call(name, arguments, _):
    def pair(key, value):
        return f"<parameter={key}>\n{value if isinstance(value, bool) else _raw(value)}\n</parameter>\n"

    return f"<tool_call>\n<function={name}>\n{_pairs(arguments, pair)}</function>\n</tool_call>"


def _glm_call(name, arguments, _):
    pairs = _pairs(
        arguments, lambda key, value: f"<arg_key>{key}</arg_key>\n<arg_value>{_raw(value)}</arg_value>\n"
    )
    return f"<tool_call>{name}\n{pairs}</tool_call>"


def _minimax_call(name, arguments, _):
    pairs = _pairs(arguments, lambda key, value: f'<parameter name="{key}">{_raw(value)}</parameter>\n')
    return f'<invoke name="{name}">\n{pairs}</invoke>\n'


def _python_call(name, arguments, _):
    return f"{name}({', '.join(f'{key}={value!r}' for key, value in arguments.items())})"


def _kimi_call(name, arguments, index):
    header = f"<|tool_call_begin|>functions.{name}:{index}<|tool_call_argument_begin|>"
    return f"{header}{_json(arguments)}<|tool_call_end|>"


def _harmony_call(name, arguments, _):
    compact = json.dumps(arguments, separators=(",", ":"))
    return f"<|channel|>commentary to=functions.{name} <|constrain|>json<|message|>{compact}<|call|>"


class Native(NamedTuple):
    calls: object  # returns the text of a list of calls
    thinking: str = ""  # what the model writes, with {} for the thought
    text: str = "{}"
    text_before_calls: str = "{}"
    has_several_calls: bool = True


_HERMES = _joined(lambda *call: f"<tool_call>\n{_object(*call)}\n</tool_call>", "\n")
_QWEN_XML = _joined(_qwen_xml_call, "\n")
_MISTRAL = _joined(lambda name, arguments, _: f"[TOOL_CALLS]{name}[ARGS]{_json(arguments)}")
_LLAMA = _joined(
    lambda name, arguments, _: _json({"name": name, "parameters": arguments}), "; ", "<|python_tag|>"
)
_R1 = _deepseek(lambda name, arguments, _: f"function<|tool▁sep|>{name}\n```json\n{_json(arguments)}\n```")
_DSML = _joined(_dsml_call, "", "<§function_calls>\n", "</§function_calls>")
_OPENED, _WHOLE = "{}\n</think>\n\n", "<think>\n{}\n</think>\n\n"

NATIVE = {
    "reasoning and tools": Native(_HERMES, _WHOLE, text_before_calls="{}\n"),
    "DeepSeek-R1-Distill.jinja": Native(_R1, _OPENED),
    "DeepSeek-R1.jinja": Native(_R1, _OPENED),
    "DeepSeek-V3.1.jinja": Native(
        _deepseek(lambda name, arguments, _: f"{name}<|tool▁sep|>{_json(arguments)}"), "{}</think>"
    ),
    "DeepSeek-V3.2.jinja": Native(
        lambda calls: _DSML(calls).replace("§", "\uff5cDSML\uff5c"), "{}</think>", text_before_calls="{}\n\n"
    ),
    "Devstral.jinja": Native(_MISTRAL),
    "GLM-4.6.jinja": Native(_joined(_glm_call, "\n"), "\n<think>{}</think>\n", text_before_calls="{}\n"),
    "Gemma-3.jinja": Native(_joined(_object, ", ", "<tool_call>[", "]</tool_call>")),
    "Gemma-4.jinja": Native(
        _joined(
            lambda name, each, _: f"<|tool_call>call:{name}{_gemma(each)}<tool_call|>",
            after="<|tool_response>",
        ),
        "<|channel>thought\n{}\n<channel|>",
    ),
    "Granite-4.0.jinja": Native(_HERMES, text_before_calls="{}\n"),
    "Hermes-3.jinja": Native(_HERMES),
    "Kimi-K2.jinja": Native(
        _joined(_kimi_call, "", "<|tool_calls_section_begin|>", "<|tool_calls_section_end|>")
    ),
    "Llama-3.1.jinja": Native(_LLAMA),
    "Llama-3.3.jinja": Native(lambda calls: _LLAMA(calls).removeprefix("<|python_tag|>")),
    "Llama-4-pythonic.jinja": Native(_joined(_python_call, ", ", "[", "]")),
    "MiniMax-M2.jinja": Native(
        _joined(_minimax_call, "", "<minimax:tool_call>\n", "</minimax:tool_call>"),
        _OPENED,
        text_before_calls="{}\n",
    ),
    "Ministral-3-Reasoning.jinja": Native(_MISTRAL, "[THINK]{}[/THINK]"),
    "Mistral-Nemo.jinja": Native(_joined(_object, ", ", "[TOOL_CALLS][", "]")),
    "Mistral-Small-3.2.jinja": Native(
        _joined(lambda name, each, index: f"[TOOL_CALLS]{name}[CALL_ID]aB3dE6gH{index}[ARGS]{_json(each)}")
    ),
    "Phi-4-mini.jinja": Native(_joined(_object, ", ", "<|tool_call|>[", "]<|/tool_call|>")),
    "QwQ.jinja": Native(_HERMES, _OPENED, text_before_calls="{}\n"),
    "Qwen2.5.jinja": Native(_HERMES, text_before_calls="{}\n"),
    "Qwen3-Coder.jinja": Native(_QWEN_XML, text_before_calls="{}\n\n"),
    "Qwen3-Instruct-2507.jinja": Native(_HERMES, text_before_calls="{}\n"),
    "Qwen3.5.jinja": Native(_QWEN_XML, _OPENED, text_before_calls="{}\n\n"),
    "Qwen3.jinja": Native(_HERMES, _WHOLE, text_before_calls="{}\n"),
    "gpt-oss.jinja": Native(
        _joined(_harmony_call),
        "<|channel|>analysis<|message|>{}<|end|><|start|>assistant",
        "<|channel|>final<|message|>{}<|return|>",
        "<|channel|>commentary<|message|>{}<|end|><|start|>assistant",
        has_several_calls=False,
    ),
}


def families(names):
    """Returns test parameters, which are skipped where the real template is missing."""
    return [real(name) if name.endswith(".jinja") else name for name in names]


def native_answer(name, thought="", text="", calls=()):
    """Returns what the family writes, and the thinking, the text and the calls that it stands for."""
    native = NATIVE[name]
    calls = list(calls if native.has_several_calls else calls[:1])
    written = native.thinking.format(thought)
    if text or not calls:
        written += (native.text_before_calls if calls else native.text).format(text)
    return written + (native.calls(calls) if calls else ""), (thought if native.thinking else "", text, calls)
