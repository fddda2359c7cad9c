"""The closed set of shapes that the engine runs, and the memory that they need. Integers only."""
