"""Scheduling and the step loop. It counts tokens and blocks, and holds no tensor."""
