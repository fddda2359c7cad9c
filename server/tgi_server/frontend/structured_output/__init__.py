"""Structured output: JSON schemas and regular expressions become llguidance grammars."""
