"""The `training` mode: fine-tuning throughput against request latency.

It follows the experiment of FineInfer (He, Lu and Alonso, EuroMLSys 2024).
"""
