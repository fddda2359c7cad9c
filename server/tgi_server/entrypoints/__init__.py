"""The entry points: the command line, HTTP, `LLM`, `batch` and TGI's shard service."""
