"""Speculative decoding: who proposes draft tokens, how many, and the rows that verify them."""
