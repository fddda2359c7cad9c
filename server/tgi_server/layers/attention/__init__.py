"""Attention backends, which read and write the paged KV cache."""
