"""All that knows a device's name."""
