"""The /v1 routes, which follow OpenAI."""
