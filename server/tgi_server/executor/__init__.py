"""Executors build a replica's workers and call them, in this process or in several."""
