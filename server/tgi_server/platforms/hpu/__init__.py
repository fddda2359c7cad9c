"""The back end for Intel Gaudi, built on Intel's PyTorch bridge (habana_frameworks)."""
