"""The servers that `peers` starts: one module each, with the settings that it gets."""
