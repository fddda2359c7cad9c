"""LoRA adapters, in slots beside the linear layers of one base model."""
