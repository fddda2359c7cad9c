"""Images in prompts: a stock vision tower, run a tile at a time beside the text model."""
