"""Checks the patch series against another release of transformers, and records that release."""
