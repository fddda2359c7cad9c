"""More than one rank: a share of the model for each, and one scheduler for all of a replica."""
