"""Loads the tokenizer exactly as transformers builds it, and serializes it for the front end."""

import logging
from pathlib import Path
from typing import Any

import transformers
from msgspec.structs import replace

from tgi_server.model.files.repository import (
    TOKENIZER_FILES,
    VOCABULARY_FILES,
    explain_load_errors,
    read_json,
)
from tgi_server.model.files.snapshot import matching, names_in
from tgi_server.protocol.errors import ConfigError, StartupError
from tgi_server.protocol.messages import TokenizerFiles

logger = logging.getLogger(__name__)

_TEKKEN = "tekken.json"
_OVERRIDE_ADVICE = "give --tokenizer-override, a Hub id or a folder that has the model's tokenizer.json"


def load_tokenizer(folder: Path, source_name: str, options: dict[str, Any]) -> Any:
    """Loads a fast tokenizer. `source_name` names it in errors, and `options` go to `AutoTokenizer`."""
    names = names_in(folder)
    # Without its files, transformers silently builds a tokenizer that has only special tokens.
    if not (vocabularies := matching(names, VOCABULARY_FILES)):
        raise _missing_error(source_name, "tokenizer files, such as tokenizer.json or tokenizer.model")
    if vocabularies == ["vocab.json"] and "merges.txt" not in names:
        raise _missing_error(source_name, "merges.txt for its vocab.json")
    with explain_load_errors(f"the tokenizer of {source_name}", folder, TOKENIZER_FILES):
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, **options)
        if type(tokenizer).__name__.startswith("MistralCommon"):
            tokenizer = _convert_tekken(folder / _TEKKEN)
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise StartupError(
            f"The tokenizer of {source_name}, {type(tokenizer).__name__}, runs only in Python, and this "
            f"server needs one of the tokenizers library: {_OVERRIDE_ADVICE}."
        )
    # transformers also builds an empty tokenizer if its class cannot read the vocabulary's format.
    if len(tokenizer) - len(tokenizer.added_tokens_decoder) <= 1:
        raise _missing_error(source_name, f"vocabulary that {type(tokenizer).__name__} can read")
    return tokenizer


def _missing_error(source_name: str, what: str) -> StartupError:
    return StartupError(f"{source_name} has no {what}: add its tokenizer's files, or {_OVERRIDE_ADVICE}.")


def _convert_tekken(path: Path) -> Any:
    """Converts Mistral's tokenizer to the tokenizers library's format.

    If mistral-common is installed, transformers prefers its tokenizer, which the front end cannot run.
    """
    from transformers.integrations.mistral import convert_tekken_tokenizer

    tokenizer = convert_tekken_tokenizer(str(path))
    tokenizer.add_bos_token = True  # as mistral-common does
    return tokenizer


def export_tokenizer(tokenizer: Any, eos_ids: frozenset[int]) -> TokenizerFiles:
    """Returns the tokenizer and its chat templates in a form that needs no transformers."""
    backend = tokenizer.backend_tokenizer
    # A tokenizer.json that was saved during training may still truncate or pad its input.
    backend.no_truncation()
    backend.no_padding()
    # transformers leaves a file's byte-order mark in the template, from where it would reach the prompt.
    templates = {
        name: text.removeprefix("\ufeff") for name, text in _named_templates(tokenizer.chat_template).items()
    }
    return TokenizerFiles(
        tokenizer_json=backend.to_str(),
        chat_template=templates.get("default"),
        tool_template=templates.get("tool_use"),
        eos_ids=tuple(sorted(eos_ids)),
        special_tokens={
            name: token for name, token in tokenizer.special_tokens_map.items() if isinstance(token, str)
        },
    )


def with_tokenizer_config(files: TokenizerFiles, location: str | None) -> TokenizerFiles:
    """Applies --tokenizer-config-path. As in TGI, it sets the chat template and its variables, but no token
    id.
    """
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
