"""text-generation-server doctor: checks a machine, and a model on it."""
