"""Loads the tokenizer exactly as transformers builds it, and hands it to the router."""

import logging
from pathlib import Path
from typing import Any

import transformers
from msgspec.structs import replace

from tgi_server.model.files.load_errors import explaining_failure
from tgi_server.model.files.repository import TOKENIZER_FILES, VOCABULARY_FILES, read_json
from tgi_server.model.files.snapshot import matching, names_in
from tgi_server.protocol.errors import ConfigError, StartupError
from tgi_server.protocol.messages import TokenizerFiles

logger = logging.getLogger(__name__)

_TEKKEN = "tekken.json"
_OTHER_TOKENIZER = "give --tokenizer-override, a Hub id or a folder that has the model's tokenizer.json"


def load_tokenizer(folder: Path, owner: str, options: dict[str, Any]) -> Any:
    """`owner` names the folder in messages, and `options` are for `AutoTokenizer`."""
    names = names_in(folder)
    # Without its files, transformers builds a tokenizer that has only special tokens, and says nothing.
    if not (vocabularies := matching(names, VOCABULARY_FILES)):
        raise _lacking(owner, "tokenizer files, such as tokenizer.json or tokenizer.model")
    if vocabularies == ["vocab.json"] and "merges.txt" not in names:
        raise _lacking(owner, "merges.txt for its vocab.json")
    with explaining_failure(f"the tokenizer of {owner}", folder, TOKENIZER_FILES):
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, **options)
        if type(tokenizer).__name__.startswith("MistralCommon"):
            tokenizer = _convert_tekken(folder / _TEKKEN)
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise StartupError(
            f"The tokenizer of {owner}, {type(tokenizer).__name__}, runs only in Python, and this server "
            f"needs one of the tokenizers library: {_OTHER_TOKENIZER}."
        )
    # It does the same when the vocabulary is in a form that the model's tokenizer class does not read.
    if len(tokenizer) - len(tokenizer.added_tokens_decoder) <= 1:
        raise _lacking(owner, f"vocabulary that {type(tokenizer).__name__} can read")
    return tokenizer


def _lacking(owner: str, what: str) -> StartupError:
    return StartupError(f"{owner} has no {what}: add its tokenizer's files, or {_OTHER_TOKENIZER}.")


def _convert_tekken(path: Path) -> Any:
    """Where mistral-common is installed, transformers prefers its tokenizer, which the router cannot run."""
    from transformers.integrations.mistral import convert_tekken_tokenizer

    tokenizer = convert_tekken_tokenizer(str(path))
    tokenizer.add_bos_token = True  # as mistral-common does
    return tokenizer


def export_tokenizer(tokenizer: Any, eos_ids: frozenset[int]) -> TokenizerFiles:
    backend = tokenizer.backend_tokenizer
    # A tokenizer.json saved during training may still cut or pad its input.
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
