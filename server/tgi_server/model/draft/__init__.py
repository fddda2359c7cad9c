"""The draft models of speculative decoding: small models, EAGLE-3 heads and multi-token prediction layers."""
