"""Runs pooling models: the stock model on padded rows, and then a pooler."""
