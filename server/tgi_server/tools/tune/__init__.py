"""`plan --tune` fits the buckets to the traffic that a server has recorded."""
