"""Which layers an adapter's config selects, by PEFT's rules. PEFT ignores the tensors of any other."""

import re
from collections.abc import Mapping
from typing import Any

# What PEFT selects, by family, where a config names nothing.
_DEFAULT_TARGETS = ("q_proj", "v_proj", "c_attn", "query_key_value", "Wqkv", "qkv_proj")


def option_that_leaves_out(config: Mapping[str, Any], name: str, is_head: bool) -> str | None:
    """None, if the linear layer of this name is selected."""
    if _matches(config.get("exclude_modules") or (), name):
        return "exclude_modules"
    targets = config.get("target_modules") or _DEFAULT_TARGETS
    if isinstance(targets, str) and targets.lower() == "all-linear":
        return "target_modules" if is_head else None
    if not _matches(targets, name):
        return "target_modules"
    chosen = config.get("layers_to_transform")
    if isinstance(targets, str) or name in targets or chosen in (None, []):
        return None
    index = _layer_index(config.get("layers_pattern"), name)
    return None if index in ([chosen] if isinstance(chosen, int) else chosen) else "layers_to_transform"


def _matches(selection: Any, name: str) -> bool:
    """A string is a pattern for the whole name, and a list holds ends of names."""
    if isinstance(selection, str):
        return bool(re.fullmatch(selection, name))
    return any(f".{name}".endswith(f".{end}") for end in selection)


def _layer_index(lists: Any, name: str) -> int | None:
    patterns = [r".*?\.[^.]*"]
    if lists:
        patterns = [rf"(?:^|.*?\.){each}" for each in ([lists] if isinstance(lists, str) else lists)]
    matches = (re.match(rf"{pattern}\.(?P<index>\d+)\.", name) for pattern in patterns)
    return next((int(match["index"]) for match in matches if match), None)
