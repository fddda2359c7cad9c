"""The CPU back end: 16-bit weights, float32 arithmetic, and C++ kernels compiled for the host's processor."""
