"""TGI's shard protocol over the engine, so that a stock Rust router can drive it."""
