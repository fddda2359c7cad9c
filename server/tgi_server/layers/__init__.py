"""The layers that replace or serve those of a stock transformers model."""
