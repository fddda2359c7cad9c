"""Chat templates, each with a tokenizer that has its markers: small ones of our own, and real ones."""

import re
from functools import cache
from pathlib import Path

import pytest
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from tgi_server.frontend.chat.renderer import ChatRenderer
from tgi_server.frontend.tokenizer import TextTokenizer
from tgi_server.protocol.messages import TokenizerFiles

REAL_FOLDER = Path(__file__).parents[3] / "shared" / "chat-templates"

_CALLS = (
    "{% for c in m.tool_calls or [] %}<call>"
    '{"name": "{{ c.function.name }}", "arguments": {{ c.function.arguments | tojson }}}</call>{% endfor %}'
)
_BODY = "{{ m.content }}" + _CALLS
_TOOLS = "{% if tools %}<|open|>tools\n{{ tools | tojson }}<|close|>{% endif %}"


def _turns(turn, prompt="<|open|>assistant\n"):
    ending = "{% if add_generation_prompt %}{{ " + repr(prompt) + " }}{% endif %}"
    return _TOOLS + "{% for m in messages %}" + turn + "{% endfor %}" + ending


OWN = {
    "plain": _turns("<|open|>{{ m.role }}\n" + _BODY + "<|close|>"),
    "no special tokens": _turns("{{ m.role | upper }}: " + _BODY + "{{ '\n' }}", "ASSISTANT: "),
    "reasoning only in the last answer": _turns(
        "<|open|>{{ m.role }}\n{% if loop.last and m.role == 'assistant' %}<think></think>{% endif %}"
        + _BODY
        + "<|close|>"
    ),
    "a prompt that opens reasoning": _turns(
        "<|open|>{{ m.role }}\n{{ m.content.split('</think>')[-1] if m.content }}" + _CALLS + "<|close|>",
        "<|open|>assistant\n<think>",
    ),
    "another end for the last answer": _turns(
        "<|open|>{{ m.role }}\n"
        + _BODY
        + "{{ '<|return|>' if loop.last and m.role == 'assistant' else '<|close|>' }}"
    ),
    "the next header ends a turn": _turns("<|{{ m.role }}|>" + _BODY, "<|assistant|>"),
    "the system beside the last question": (
        "{% for m in messages if m.role != 'system' %}{% if m.role == 'assistant' %}"
        + _BODY
        + "<|close|>{% else %}[ASK]{% if loop.last and messages[0].role == 'system' %}"
        "{{ messages[0].content }} {% endif %}{{ m.content }}[/ASK]{% endif %}{% endfor %}"
    ),
    "a last result is closed otherwise": _turns(
        "<|open|>{{ m.role }}\n" + _BODY + "{{ ' ' if m.role == 'tool' and not loop.last }}<|close|>"
    ),
    "earlier turns need a content": _turns(
        "<|open|>{{ m.role }}\n{{ m.content if loop.last else m.content.strip() }}" + _CALLS + "<|close|>"
    ),
    "markers that are not special": _turns(
        "{% if m.role == 'tool' %}<result>{{ m.content }}</result>{% else %}"
        "<{{ m.role }}>" + _BODY + "<|close|>{% endif %}",
        "<assistant><think>",
    ),
    "reasoning and tools": _turns(
        "<|open|>{{ m.role }}\n{% if m.reasoning_content %}<think>\n{{ m.reasoning_content }}\n</think>\n\n"
        "{% endif %}{{ m.content }}{% for c in m.tool_calls or [] %}{{ '\n' if m.content or not loop.first }}"
        '<tool_call>\n{"name": "{{ c.function.name }}", "arguments": {{ c.function.arguments | tojson }}}\n'
        "</tool_call>{% endfor %}<|close|>"
    )
    + "{% if add_generation_prompt and enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}",
}
REAL = sorted(path.name for path in REAL_FOLDER.glob("*.jinja"))

_MARKER = re.compile(r"<[^<>\s'\"{}]+>|\[/?[A-Z_]+\]|\]~!?b[\]\[]|\[e~\[")
_ROLE_MARKERS = [form.format(role) for form in ("<{}>", "<|{}|>") for role in ("system", "user", "assistant")]
# As in the models' own tokenizers. DeepSeek's markers, with their wide bars, are not special.
_SPECIAL = re.compile(r"<\|.*|.*\|>|</?s>|\[.*|\]~.*|<(start|end)_of_turn>")
_NEXT_HEADER_ENDS = {
    "the next header ends a turn": ("<|user|>", "<|tool|>"),
    "GLM-4.6.jinja": ("<|user|>", "<|observation|>"),
}


def real(name):
    return pytest.param(name, marks=pytest.mark.skipif(name not in REAL, reason=f"needs {REAL_FOLDER}"))


EVERY_TEMPLATE = pytest.mark.parametrize("name", [*OWN, *REAL])


@cache
def reference(name):
    source = OWN.get(name) or (REAL_FOLDER / name).read_text()
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({letter: index for index, letter in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    markers = {*_MARKER.findall(source), *_ROLE_MARKERS, "<|tool|>", "<s>", "</s>", "<think>", "</think>"}
    backend.add_tokens([AddedToken(each, special=bool(_SPECIAL.fullmatch(each))) for each in sorted(markers)])
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=source
    )


@cache
def files(name):
    tokenizer = reference(name)
    return TokenizerFiles(
        tokenizer_json=tokenizer.backend_tokenizer.to_str(),
        chat_template=tokenizer.chat_template,
        special_tokens={"bos_token": "<s>", "eos_token": "</s>"},
        eos_ids=tuple(tokenizer.convert_tokens_to_ids(["</s>", *_NEXT_HEADER_ENDS.get(name, ())])),
    )


@cache
def ours(name):
    return TextTokenizer(files(name).tokenizer_json), ChatRenderer(files(name))


LAMP = {
    "type": "function",
    "function": {
        "name": "set_lamp",
        "description": "Switches a lamp.",
        "parameters": {
            "type": "object",
            "properties": {"room": {"type": "string", "description": "Where it is."}},
            "required": ["room"],
        },
    },
}


def say(role, content):
    return {"role": role, "content": content}


def exchange(room, result):
    """A call and its result."""
    call_id = room[:9].ljust(9, "0")  # Mistral's templates demand nine letters or digits
    call = {"id": call_id, "type": "function", "function": {"name": "set_lamp", "arguments": {"room": room}}}
    return [
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "content": result, "tool_call_id": call_id},
    ]
