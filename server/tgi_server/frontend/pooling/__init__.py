"""Embeddings, reranking and question answering: all that lies in front of the engine."""
