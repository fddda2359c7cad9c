"""Reads quantized checkpoints: GPTQ, AWQ, FP8 and compressed-tensors."""
