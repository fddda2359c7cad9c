"""OpenAI's files and fine-tuning jobs, kept in --adapter-dir."""
