"""Run-time patches to transformers: what a static, fast step needs it to do differently."""
