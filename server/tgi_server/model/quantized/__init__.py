"""Checkpoints that are stored quantized: reading them, and writing one."""
