"""Whether the host outruns a card: the whole server, with a wait in place of the model."""
