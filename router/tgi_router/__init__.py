"""The HTTP front: one module per dialect, the engine client and the metrics."""
