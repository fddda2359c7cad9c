"""LoRA adapters as files: where they come from, PEFT's format, and checks against the base model."""
