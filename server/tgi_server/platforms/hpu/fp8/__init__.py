"""FP8 weights and cache on Gaudi 2 and 3."""
