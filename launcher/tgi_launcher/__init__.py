"""Starts, watches and drains the router and the engine."""
