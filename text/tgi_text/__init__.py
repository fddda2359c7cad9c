"""Text in and out: templates, tokenizing, validation, detokenizing and stop strings."""
