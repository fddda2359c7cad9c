"""FP8 weights and an FP8 KV cache, on Gaudi 2 and 3."""
