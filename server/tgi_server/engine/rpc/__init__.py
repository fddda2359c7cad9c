"""The engine's gRPC service."""
