"""Recurrent layers on packed tokens: short convolutions, the gated delta rule, and Mamba 2's scan."""
