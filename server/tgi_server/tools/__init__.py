"""The commands of text-generation-server that do not serve requests."""
