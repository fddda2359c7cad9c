"""XLA, through JAX and torchax: the way to a TPU."""
