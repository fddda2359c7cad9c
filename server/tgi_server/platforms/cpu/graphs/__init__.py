"""Graph capture and replay on the CPU, for `--execution graphs`.

The decoder layers are traced once into a program that describes what they do to one token. The C++ kernels
replay that program for any number of tokens, without returning to Python between operators.
"""
