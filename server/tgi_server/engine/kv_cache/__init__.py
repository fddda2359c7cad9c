"""The KV cache's bookkeeping: block tables, the block pool and the prefix cache."""
