"""`text-generation-server batch` answers a file of prompts."""
