"""Readers for training data, batch input and prompt files. docs/data-files.md describes their formats."""
