"""Artifacts: folders that `export` writes, each with a model, its plan and its compiled code."""
