"""`text-generation-server chat`, a terminal client of a running server."""
