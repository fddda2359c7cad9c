"""The `text-generation-benchmark` command: load generation, measurement and reports."""
