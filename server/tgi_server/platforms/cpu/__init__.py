"""The CPU: 16-bit weights, float32 arithmetic, and kernels built for the processor at hand."""
