"""Shapes that tune themselves: a server counts what steps need, and `plan --tune` fits a set to that."""
