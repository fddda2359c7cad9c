"""The layers that replace or support those of a stock transformers model."""
