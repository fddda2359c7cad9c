"""The `host` mode: measures whether the host can keep up with a card, by replacing each step with a wait."""
