"""Run-time patches that make stock transformers models run on static shapes, and faster."""
