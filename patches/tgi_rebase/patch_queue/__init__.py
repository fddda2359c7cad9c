"""Moves the patch queue to another release of transformers."""
