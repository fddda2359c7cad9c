"""The experiment of FineInfer (He, Lu and Alonso, EuroMLSys 2024): training against latency."""
