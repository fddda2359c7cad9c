"""Bucket tuning: a server records the sizes of its steps, and `plan --tune` fits buckets to them."""
