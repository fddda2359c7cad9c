"""A worker holds one rank's part of the model on one device, and runs its steps."""
