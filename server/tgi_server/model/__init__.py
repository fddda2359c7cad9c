"""The stock transformers CausalLM, loaded as a stream and run in three parts over a paged cache."""
