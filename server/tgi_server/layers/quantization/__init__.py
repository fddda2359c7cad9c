"""Quantized weights, and the methods that hold them on a device and multiply by them."""
