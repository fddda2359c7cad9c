"""Inspects a stock transformers model, loads its weights as a stream, and wraps it for the runner."""
