"""Users' data files: training data, batch input and prompts. docs/data-files.md describes them."""
