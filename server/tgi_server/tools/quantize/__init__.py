"""`text-generation-server quantize` writes a quantized checkpoint."""
