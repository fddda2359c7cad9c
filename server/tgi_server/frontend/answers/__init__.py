"""The parts of a chat model's answer, which are its thinking, its text and its tool calls."""
