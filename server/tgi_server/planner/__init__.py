"""The planner: the token limits, the closed set of buckets, and the memory that they need. No tensors."""
