"""The fallback runner, for models whose attention is their own. They see a dense, padded cache."""
