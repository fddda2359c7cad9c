"""Hands the router the tokenizer exactly as transformers builds it."""

import logging
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from tgi_protocol.errors import ConfigError, StartupError
from tgi_protocol.messages import TokenizerFiles
from tgi_server.model.repository import read_json

logger = logging.getLogger(__name__)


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


def with_tokenizer_config(files: TokenizerFiles, location: str | None) -> TokenizerFiles:
    """As in TGI, the file gives the chat template and its variables, and changes no token's id."""
    if location is None:
        return files
    path = Path(location).expanduser()
    if not path.is_file():
        raise ConfigError(f"--tokenizer-config-path {location} is not a file: name a tokenizer_config.json.")
    content = read_json(path)
    tokens = {
        name: value.get("content") if isinstance(value, dict) else value
        for name, value in content.items()
        if name.endswith("_token")
    }
    texts = {name: token for name, token in tokens.items() if isinstance(token, str)}
    files = replace(files, special_tokens=files.special_tokens | texts)
    if content.get("chat_template") is None:
        logger.warning("--tokenizer-config-path %s has no chat_template, so the model's stays.", location)
        return files
    templates = _named_templates(content["chat_template"])
    if "default" not in templates:
        raise ConfigError(
            f"--tokenizer-config-path {location} cannot be used: its chat_template must be text, "
            "or a list of objects with a name and a template, one of them named default."
        )
    return replace(files, chat_template=templates["default"], tool_template=templates.get("tool_use"))


def _named_templates(value: Any) -> dict[str, str]:
    if isinstance(value, list):
        value = {str(each.get("name")): each.get("template") for each in value if isinstance(each, dict)}
    named = value if isinstance(value, dict) else {"default": value}
    return {name: template for name, template in named.items() if isinstance(template, str)}
