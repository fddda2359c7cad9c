"""`LLM` runs a model from a Python program, without a server."""
