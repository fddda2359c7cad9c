"""Tool calls: the prompt that offers the tools, the grammar that keeps calls valid, and their reader."""
