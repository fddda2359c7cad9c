"""The text in which a model writes its tool calls."""

from collections.abc import Sequence

from msgspec import Struct


class CallFormat(Struct, frozen=True):
    """A model's tool call format: `opening NAME middle ARGS (separator NAME middle ARGS)* closing`."""

    opening: str
    middle: str
    separator: str | None  # None if a message holds only one call
    closing: str

    def write(self, calls: Sequence[tuple[str, str]]) -> str:
        """Returns the text of the calls, each given as its name and its JSON arguments."""
        separator = self.separator or f"{self.closing}\n{self.opening}"
        written = (name + self.middle + arguments for name, arguments in calls)
        return self.opening + separator.join(written) + self.closing


# This is the fallback for a model whose chat template has no usable format.
PLAIN_FORMAT = CallFormat('<tool_call>[{"name": "', '", "arguments": ', '}, {"name": "', "}]</tool_call>")
