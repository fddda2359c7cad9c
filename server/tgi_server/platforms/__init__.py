"""The device back ends: Gaudi (hpu), the CPU, CUDA and XLA. Each implements `interface.Device`."""
