"""Reads quantized checkpoints: GPTQ, AWQ, FP8, MXFP4 and compressed-tensors."""
