"""The requests, outputs, errors and RPC calls that the processes exchange."""
