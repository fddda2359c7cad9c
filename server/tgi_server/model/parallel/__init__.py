"""How tensor and pipeline parallelism split a model between ranks."""
