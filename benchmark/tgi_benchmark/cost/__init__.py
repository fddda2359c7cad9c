"""The `cost` mode: the cost model's estimates for Gaudi, and the checks of that model. It needs no card."""
