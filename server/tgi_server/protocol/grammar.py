"""The llguidance limits and error texts on which the front end and the engine agree."""

import re

from llguidance import LLParserLimits

PARSER_LIMITS = LLParserLimits(
    initial_lexer_fuel=200_000_000,
    step_lexer_fuel=200_000_000,
    max_items_in_row=1_000_000,
    step_max_items=200_000_000,
    verbose_errors=False,
)

# The captures by which the engine knows whether an answer is inside its thinking.
THINKING_STARTED, THINKING_ENDED = "thinking_started", "thinking_ended"

QUOTED_CHARACTERS = 300


def explain(problem: str) -> str:
    """One line of llguidance's report, without the Lark that the user never wrote."""
    if problem.startswith("NoExtension"):
        return "no text can match it"
    if cause := re.search(r"^error: (.*)", problem, re.MULTILINE):
        return f"bad regular expression: {cause[1]}"
    if problem.startswith("oneOf"):
        return "the choices of a oneOf may overlap; write anyOf"
    return re.sub(r"^at \d+\(\d+\): ", "", problem).partition("\n")[0][:QUOTED_CHARACTERS]
