"""Shapes that tune themselves: a server counts what its steps needed, and `plan --tune` fits a set to that."""
