"""From logits to tokens, on static shapes."""
