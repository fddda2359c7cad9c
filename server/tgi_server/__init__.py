"""The engine process: plan, scheduler, model wrapper, sampling and devices."""
