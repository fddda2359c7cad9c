"""The settings, their flags and variables, and the feature-compatibility matrix."""
