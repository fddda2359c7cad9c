"""Hands the router the tokenizer exactly as transformers builds it."""

from typing import Any

from tgi_protocol.errors import StartupError
from tgi_protocol.messages import TokenizerFiles


def export_tokenizer(tokenizer: Any, eos_ids: frozenset[int]) -> TokenizerFiles:
    backend = getattr(tokenizer, "backend_tokenizer", None)
    if backend is None:
        raise StartupError(
            f"{type(tokenizer).__name__} has no form for the tokenizers library: "
            "add a tokenizer.json to the model."
        )
    # A tokenizer.json saved during training may still cut or pad its input.
    backend.no_truncation()
    backend.no_padding()
    template = tokenizer.chat_template
    return TokenizerFiles(
        tokenizer_json=backend.to_str(),
        chat_template=template.get("default") if isinstance(template, dict) else template,
        tool_template=template.get("tool_use") if isinstance(template, dict) else None,
        eos_ids=tuple(sorted(eos_ids)),
        special_tokens={
            name: token for name, token in tokenizer.special_tokens_map.items() if isinstance(token, str)
        },
    )
