"""The range of FP8, which depends on the card."""

import torch

# Gaudi 2 keeps E4M3's top exponent for infinity and NaN, though torch gives the type the same name.
_E4M3_LARGEST = {"GAUDI2": 240.0, "GAUDI3": 448.0}


def has_fp8(card_name: str) -> bool:
    return _generation(card_name) in _E4M3_LARGEST


def largest_value(card_name: str, dtype: torch.dtype) -> float:
    return _E4M3_LARGEST[_generation(card_name)] if dtype == torch.float8_e4m3fn else torch.finfo(dtype).max


def _generation(card_name: str) -> str:
    """Variants of a card have a letter more."""
    return card_name.upper()[: len("GAUDI2")]
