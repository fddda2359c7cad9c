"""LoRA adapters as files: PEFT's format, their checks, and merging into a base model."""
