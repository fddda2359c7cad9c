"""Example request bodies for /docs, by title. Each is short, and works as it stands."""

from typing import Any

Examples = dict[str, Any]

_PROMPT = "Monday, Tuesday, Wednesday,"
_LENGTH = {"max_new_tokens": 8}
_GREEDY = {"inputs": _PROMPT, "parameters": _LENGTH}
_QUESTION = {"messages": [{"role": "user", "content": "Name a colour."}], "max_tokens": 8}
_INPUT = {"input": "Name a colour.", "max_output_tokens": 8}

GENERATE: Examples = {
    "Greedy": _GREEDY,
    "Sampled, with details": {
        "inputs": _PROMPT,
        "parameters": _LENGTH | {"temperature": 0.7, "seed": 1, "details": True},
    },
}
TOKENIZE: Examples = {"A text": {"inputs": _PROMPT}}
CHAT: Examples = {"A chat": _QUESTION, "A streamed chat": _QUESTION | {"stream": True}}
COUNT_TOKENS: Examples = {"A chat": {"messages": _QUESTION["messages"]}}
INPUT_TOKENS: Examples = {"A question": {"input": _INPUT["input"]}}
RESPONSE: Examples = {"A response": _INPUT, "A streamed response": _INPUT | {"stream": True}}
COMPLETION: Examples = {
    "A completion": {"prompt": _PROMPT, "max_tokens": 8},
    "Scores of a prompt": {"prompt": _PROMPT, "max_tokens": 0, "echo": True, "logprobs": 1},
}
VERTEX: Examples = {"A prompt and a chat": {"instances": [_GREEDY, _QUESTION]}}
KSERVE: Examples = {
    "The bytes of Hello": {
        "id": "1",
        "parameters": _LENGTH,
        "inputs": [{"name": "prompt", "shape": [1, 5], "datatype": "BYTES", "data": list(b"Hello")}],
        "outputs": [{"name": "answer"}],
    }
}
