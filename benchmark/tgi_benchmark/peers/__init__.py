"""The `peers` mode, which compares tgi-hpu with other CPU inference servers. Each peer has a module here."""
