"""Turns a request's `reasoning_effort` into a template's own variables, or else into a thinking budget."""

from collections.abc import Sequence
from typing import Any

from tgi_server.frontend.chat.template import ChatTemplate
from tgi_server.protocol.errors import ValidationError

EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
# The thinking tokens of an effort for which the template has no level. The higher ones have no limit.
_BUDGET_BY_EFFORT = {"none": 0, "minimal": 512, "low": 2048}
_SWITCHES = ("enable_thinking", "thinking")


def effort_variables(template: ChatTemplate, levels: Sequence[str], effort: str | None) -> dict[str, Any]:
    """Returns the variables for an effort. `levels` are those of the template's `reasoning_effort`."""
    if effort is None:
        return {}
    if effort not in EFFORTS:
        raise ValidationError(
            f"`reasoning_effort` must be one of {', '.join(EFFORTS)}. Given: {effort!r:.40}"
        )
    switches = [name for name in _SWITCHES if name in template.variables]
    variables: dict[str, Any] = dict.fromkeys(switches[:1], effort != "none")
    # The levels are in descending order, so that the higher of two equally near ones wins.
    usable = [level for level in reversed(levels) if level != "none" or effort == "none"]
    if usable and not (effort == "none" and variables and effort not in usable):
        wanted = EFFORTS.index(effort)
        variables["reasoning_effort"] = min(usable, key=lambda level: abs(EFFORTS.index(level) - wanted))
    return variables


def effort_budget(levels: Sequence[str], effort: str | None) -> int | None:
    """Returns the most thinking tokens that an effort allows."""
    has_own_level = effort != "none" and bool(set(levels) - {"none"})
    return None if effort is None or has_own_level else _BUDGET_BY_EFFORT.get(effort)
