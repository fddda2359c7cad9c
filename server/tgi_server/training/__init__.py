"""LoRA fine-tuning on the served model's own weights. `engine.training` decides when its work runs."""
