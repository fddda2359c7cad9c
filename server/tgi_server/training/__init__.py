"""Fine-tuning in the time that serving leaves, on the weights that it serves."""
