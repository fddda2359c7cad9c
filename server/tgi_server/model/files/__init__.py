"""A model's files, in a local folder or on the Hub. Nothing here builds a model."""
