"""Supervision starts the ranks' processes, locally or on Ray, and restarts them when they fail."""
