"""Recurrent layers on packed tokens: short convolutions, the gated delta rule, and Mamba's scans."""
