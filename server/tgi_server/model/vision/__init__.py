"""The vision encoders of multimodal models, and how they are loaded."""
